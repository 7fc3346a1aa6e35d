"""Chunks of queries: the window as a banded block, and only the selected entries gathered.

The backward pass recomputes a chunk's probabilities from the saved log-sum-exp.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.chunks import MASKED, Span, over_chunks
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.support import Block, Keys, Support, Tiling, over_support, plan_tiling


@partial(jax.custom_vjp, nondiff_argnums=(6,))
def attend(
    queries: Array,
    window_kv: Array,
    window_lengths: Array,
    sink: Array,
    entries: Array | None,
    support: Support | None,
    scale: float,
) -> tuple[Array, Array]:
    return _forward(queries, window_kv, window_lengths, sink, entries, support, scale)[0]


def _forward(
    queries: Array,
    window_kv: Array,
    window_lengths: Array,
    sink: Array,
    entries: Array | None,
    support: Support | None,
    scale: float,
) -> tuple[tuple[Array, Array], Any]:
    tiling, window, window_table, entry_table = _prepare(queries, window_kv, entries, support)

    def attend_chunk(_: None, start: Array, chunk: Any) -> tuple[None, Any]:
        q, lengths, support = chunk

        def add_keys(table: Array, keys: Keys, state: Any) -> Any:
            output, top, mass = state
            rows = keys.read(table)
            logits = jnp.where(keys.mask[:, :, None], keys.dot(q, rows) * scale, MASKED)
            new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
            weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
            mass = decay * mass + weights.sum(-1, keepdims=True)
            return decay * output + keys.mix(weights, rows), new_top, mass

        zeros = jnp.zeros_like(q, jnp.float32)
        only_sink = (
            zeros,
            zeros[..., :1] + jnp.maximum(sink, MASKED / 2)[:, None],
            zeros[..., :1] + 1,
        )
        state = add_keys(window_table, _band(start, lengths, window), only_sink)
        local_log_mass = state[1] + jnp.log(state[2])
        if support is not None:
            state = over_support(support, tiling, partial(add_keys, entry_table), state)
        output, top, mass = state
        return None, ((output / mass).astype(q.dtype), top + jnp.log(mass), local_log_mass[..., 0])

    chunks = queries, window_lengths, support
    _, (output, log_mass, local_log_mass) = over_chunks(attend_chunk, None, chunks, tiling.chunk)
    residuals = queries, window_kv, window_lengths, sink, entries, support, output, log_mass
    return (output, local_log_mass), residuals


def _backward(scale: float, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    queries, window_kv, window_lengths, sink, entries, support, output, log_mass = residuals
    tiling, window, window_table, entry_table = _prepare(queries, window_kv, entries, support)
    heads = queries.shape[2]

    def pull_back_chunk(dtables: Any, start: Array, chunk: Any) -> tuple[Any, Any]:
        q, lengths, support, output, log_mass, doutput = chunk
        baseline = jnp.sum(output.astype(jnp.float32) * doutput, axis=-1, keepdims=True)
        # A row is both key and value, so one product serves both of its roles.
        both = jnp.concatenate([q, doutput], axis=2)

        def add_keys(table: Array, keys: Keys, state: Any) -> Any:
            dq, dtable = state
            rows = keys.read(table)
            dots = keys.dot(both, rows)
            logits = jnp.where(keys.mask[:, :, None], dots[:, :, :heads] * scale, MASKED)
            probabilities = jnp.exp(logits - log_mass)
            dlogits = probabilities * (dots[:, :, heads:] - baseline) * scale
            weights = jnp.concatenate([dlogits, probabilities], axis=2)
            return dq + keys.mix(dlogits, rows), keys.scatter(dtable, weights, both)

        dwindow, dentries = dtables
        state = jnp.zeros_like(q, jnp.float32), dwindow
        dq, dwindow = add_keys(window_table, _band(start, lengths, window), state)
        if support is not None:
            add_entries = partial(add_keys, entry_table)
            dq, dentries = over_support(support, tiling, add_entries, (dq, dentries))
        return (dwindow, dentries), (dq.astype(q.dtype), baseline)

    (dwindow, dentries), (dqueries, baseline) = over_chunks(
        pull_back_chunk,
        jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), (window_table, entry_table)),
        (queries, window_lengths, support, output, log_mass, cotangents[0]),
        tiling.chunk,
    )
    dsink = -jnp.sum(jnp.exp(sink[:, None] - log_mass) * baseline, axis=(0, 1, 3))
    dwindow, dentries = jax.tree.map(
        lambda d, x: d[:, : x.shape[1]].astype(x.dtype), (dwindow, dentries), (window_kv, entries)
    )
    return dqueries, dwindow, None, dsink, dentries, None


attend.defvjp(_forward, _backward)


def _prepare(
    queries: Array, window_kv: Array, entries: Array | None, support: Support | None
) -> tuple[Tiling, int, Array, Any]:
    """The tiling, the window, and both tables padded for it."""
    length = queries.shape[1]
    window = window_kv.shape[1] - length + 1
    tiling = plan_tiling(queries.shape, support, 0 if entries is None else entries.shape[1], window)
    window_table = pad_axis(window_kv, 1, round_up(length, tiling.chunk) + window - 1)
    return tiling, window, window_table, None if entries is None else tiling.pad(entries)


def _band(start: Array, lengths: Array, window: int) -> Block:
    chunk = lengths.shape[1]
    stop = jnp.broadcast_to(jnp.arange(chunk) + window, lengths.shape)
    return Block(start, Span(stop - lengths, stop).mask(0, chunk + window - 1))
