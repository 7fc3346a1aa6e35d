"""Chunks of queries: the window as a banded block, and only the selected entries gathered."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.kernels.chunks import MASKED, RunningSoftmax, Span, find_baseline, over_chunks
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.document_blocks import KEY_BLOCK, over_document_blocks
from moe_jax.kernels.sparse_attention.operands import Attended, Gradients, Operands
from moe_jax.kernels.support import Block, Gathered, Keys, Tiling, over_support, plan_tiling


def forward(operands: Operands, scale: float) -> Attended:
    tiling, window_table, entry_table = _prepare(operands)

    def attend_chunk(_: None, start: Array, chunk: Any) -> tuple[None, Attended]:
        q, lengths, support = chunk
        local = softmax = only_sink(q, operands.sink)
        if operands.window:
            band = _band(start, lengths, operands.window)
            local = softmax = add_keys(q, scale, window_table, band, local)
        if support is not None:
            softmax = over_support(support, tiling, partial(add_keys, q, scale, entry_table), local)
        log_masses = softmax.log_mass[..., 0], local.log_mass[..., 0]
        return None, Attended(softmax.output.astype(q.dtype), *log_masses)

    chunks = operands.queries, operands.window_lengths, operands.support
    return over_chunks(attend_chunk, None, chunks, tiling.chunk)[1]


def forward_invariantly(
    operands: Operands, document_lengths: Int[Array, "batch seq"] | None, scale: float
) -> tuple[Array, Array]:
    queries, window_kv, _, sink, entries, support = operands
    block = min(round_up(operands.window, 16), KEY_BLOCK)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, tuple[Array, Array]]:
        q, window, origin, support = chunk
        from_window, from_entries = (partial(add_keys, q, scale, x) for x in (window_kv, entries))
        local = softmax = only_sink(q, sink)
        if window is not None:
            local = softmax = over_document_blocks(window, origin, from_window, local, block)
        if isinstance(support, Span):
            softmax = over_document_blocks(support, support.first, from_entries, local)
        elif support is not None:
            softmax = from_entries(Gathered(*support), local)
        return None, (softmax.output.astype(q.dtype), local.log_mass[..., 0])

    window = origin = None
    if document_lengths is not None:
        window = operands.window_span
        origin = window.stop - document_lengths
    chunks = queries, window, origin, support
    size = plan_tiling(queries.shape, support, 2**30, operands.window).chunk
    return over_chunks(attend_chunk, None, chunks, size)[1]


def only_sink(queries: Array, sink: Array) -> RunningSoftmax:
    zeros = jnp.zeros_like(queries, jnp.float32)
    return RunningSoftmax(zeros, zeros[..., :1] + sink[:, None], zeros[..., :1] + 1)


def add_keys(
    queries: Array, scale: float, table: Any, keys: Keys, softmax: RunningSoftmax
) -> RunningSoftmax:
    rows = keys.read(table)
    logits = jnp.where(keys.mask[:, :, None], keys.dot(queries, rows) * scale, MASKED)
    return softmax.add(logits, lambda weights: keys.mix(weights, rows))


def backward(operands: Operands, attended: Attended, doutput: Array, scale: float) -> Gradients:
    tiling, window_table, entry_table = _prepare(operands)
    heads = operands.queries.shape[2]

    def pull_back_chunk(dtables: Any, start: Array, chunk: Any) -> tuple[Any, Any]:
        q, lengths, support, (output, log_mass, _), doutput = chunk
        baseline = find_baseline(output, doutput)
        # A row is both key and value, so one matmul serves both of its roles.
        both = jnp.concatenate([q, doutput], axis=2)

        def pull_back_keys(table: Array, keys: Keys, state: Any) -> Any:
            dq, dtable = state
            rows = keys.read(table)
            dots = keys.dot(both, rows)
            logits = jnp.where(keys.mask[:, :, None], dots[:, :, :heads] * scale, MASKED)
            probabilities = jnp.exp(logits - log_mass[..., None])
            dlogits = probabilities * (dots[:, :, heads:] - baseline[..., None]) * scale
            weights = jnp.concatenate([dlogits, probabilities], axis=2)
            return dq + keys.mix(dlogits, rows), keys.scatter(dtable, weights, both)

        dwindow, dentries = dtables
        dq = jnp.zeros_like(q, jnp.float32)
        if operands.window:
            band = _band(start, lengths, operands.window)
            dq, dwindow = pull_back_keys(window_table, band, (dq, dwindow))
        if support is not None:
            pull_back_entries = partial(pull_back_keys, entry_table)
            dq, dentries = over_support(support, tiling, pull_back_entries, (dq, dentries))
        return (dwindow, dentries), (dq.astype(q.dtype), baseline)

    dtables, (dqueries, baseline) = over_chunks(
        pull_back_chunk,
        jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), (window_table, entry_table)),
        (operands.queries, operands.window_lengths, operands.support, attended, doutput),
        tiling.chunk,
    )
    return Gradients(dqueries, dtables[0], dtables[1], baseline)


def _prepare(operands: Operands) -> tuple[Tiling, Any, Any]:
    """The tiling, and both tables padded for it."""
    shape, window, entries = operands.queries.shape, operands.window, operands.entries
    tiling = plan_tiling(
        shape, operands.support, 0 if entries is None else entries.shape[1], window
    )
    rows = round_up(shape[1], tiling.chunk) + window - 1
    window_table = pad_axis(operands.window_kv, 1, rows) if window else None
    return tiling, window_table, None if entries is None else tiling.pad(entries)


def _band(start: Array, lengths: Array, window: int) -> Block:
    chunk = lengths.shape[1]
    stop = jnp.broadcast_to(jnp.arange(chunk) + window, lengths.shape)
    return Block(start, Span(stop - lengths, stop).mask(0, chunk + window - 1))
