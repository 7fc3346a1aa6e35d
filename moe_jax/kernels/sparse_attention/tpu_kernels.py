"""The TPU kernels of sparse attention. All heads of one query are the rows of each matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from moe_jax.kernels.chunks import MASKED
from moe_jax.kernels.tpu import contract

UNROLL = 8


class Keys(NamedTuple):
    spans: Int[Array, "batch seq _"]
    """First and stop: in the query's band and then, if there is a table, in it or in `rows`."""
    bands: Float[Array, "batch runs twice_reach d"]
    table: Float[Array, "batch entries d"] | None = None
    rows: Int[Array, "batch seq k"] | None = None


class _Block(NamedTuple):
    keys: Array
    """Zeros where the query does not see them."""
    seen: Array
    start: Any


def forward(scale: float, _: int, keys: Any, inputs: Any, sink: Any, *results: Any) -> None:
    (queries,), ((output, log_mass, local_log_mass), _, scratch) = inputs, results

    @pl.loop(0, queries.shape[0])
    def attend_query(i: Array) -> None:
        query = queries[i]

        def add_block(block: _Block, state: Any) -> Any:
            total, top, mass = state
            logits = _logits(query, block, scale)
            new_top = jnp.maximum(top, logits.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
            total = decay * total + contract(weights.astype(query.dtype), block.keys, 1, 0)
            return total, new_top, decay * mass + weights.sum(axis=1, keepdims=True)

        only_sink = (
            jnp.zeros(query.shape, jnp.float32),
            sink[...],
            jnp.ones(sink.shape, jnp.float32),
        )
        _, top, mass = state = add_block(_band(keys, i, query.dtype), only_sink)
        local_log_mass[i] = _flip(top + jnp.log(mass))
        total, top, mass = _over_entries(keys, i, scratch, query.dtype, add_block, state)
        output[i], log_mass[i] = (total / mass).astype(query.dtype), _flip(top + jnp.log(mass))


def backward(
    scale: float, steps_per_band: int, keys: Any, inputs: Any, _: None, *results: Any
) -> None:
    (queries, doutput, log_masses, baselines), ((dqueries,), dtables, scratch) = inputs, results
    step = pl.program_id(1)
    for dtable, is_new in zip(dtables, (step % steps_per_band == 0, step == 0), strict=False):
        pl.when(is_new)(partial(_clear, dtable))

    @pl.loop(0, queries.shape[0])
    def pull_back_query(i: Array) -> None:
        query, dout, log_mass, baseline = (
            queries[i],
            doutput[i],
            *(_flip(x[i]) for x in (log_masses, baselines)),
        )

        def pull_back(block: _Block) -> tuple[Array, Array]:
            probabilities = jnp.exp(_logits(query, block, scale) - log_mass)
            dlogits = probabilities * (contract(dout, block.keys, 1, 1) - baseline) * scale
            # A row is both key and value, so one matmul serves both of its roles.
            weights = jnp.concatenate([dlogits, probabilities]).astype(query.dtype)
            dkeys = contract(weights, jnp.concatenate([query, dout]), 0, 0)
            return contract(dlogits.astype(query.dtype), block.keys, 1, 0), dkeys

        def add_block(block: _Block, dquery: Array) -> Array:
            (part, dkeys), dtable = pull_back(block), dtables[1]
            if keys.rows is None:
                dtable[pl.ds(block.start, len(dkeys))] += dkeys
                return dquery + part
            scratch[...] = dkeys  # Zeros where the query sees nothing.

            def add_row(place: Any, row: Any) -> None:
                dtable[row] += scratch[place]

            _over_rows(keys, i, block.start, len(dkeys), add_row)
            return dquery + part

        dquery, dband = pull_back(_band(keys, i, query.dtype))
        dtables[0][...] += dband
        dquery = _over_entries(keys, i, scratch, query.dtype, add_block, dquery)
        dqueries[i] = dquery.astype(query.dtype)


def _band(keys: Any, i: Array, dtype: Any) -> _Block:
    return _block(keys.bands[...], 0, keys.spans[i, 0], keys.spans[i, 1], dtype)


def _over_entries(
    keys: Any, i: Array, scratch: Any, dtype: Any, add_block: Callable[..., Any], state: Any
) -> Any:
    if keys.table is None:
        return state
    first, stop, size = keys.spans[i, 2], keys.spans[i, 3], scratch.shape[0]

    def copy_row(place: Any, row: Any) -> None:
        scratch[place] = keys.table[row]

    def step(number: Array, state: Any) -> Any:
        start = pl.multiple_of(number * size, size)
        if keys.rows is not None:
            _over_rows(keys, i, start, size, copy_row)
        rows = keys.table[pl.ds(start, size)] if keys.rows is None else scratch[...]
        return add_block(_block(rows, start, first, stop, dtype), state)

    return lax.fori_loop(lax.div(first, size), lax.div(stop + size - 1, size), step, state)


def _over_rows(keys: Any, i: Array, start: Array, size: int, visit: Callable[..., None]) -> None:
    """`visit(place in the block, row of the table)`."""

    @pl.loop(0, size // UNROLL)
    def _(turn: Array) -> None:
        for offset in range(UNROLL):
            place = turn * UNROLL + offset
            visit(pl.ds(place, 1), pl.ds(keys.rows[i, start + place], 1))


def _block(rows: Array, start: Any, first: Array, stop: Array, dtype: Any) -> _Block:
    def is_seen(shape: tuple[int, ...], axis: int) -> Array:
        places = start + lax.broadcasted_iota(jnp.int32, shape, axis)
        return (first <= places) & (places < stop)

    keys = jnp.where(is_seen(rows.shape, 0), rows.astype(jnp.float32), 0).astype(dtype)
    return _Block(keys, is_seen((1, len(rows)), 1), start)


def _logits(query: Array, block: _Block, scale: float) -> Array:
    return jnp.where(block.seen, contract(query, block.keys, 1, 1) * scale, MASKED)


def _flip(x: Array) -> Array:
    """Between a column, as the matmuls need it, and a row, which memory holds unpadded."""
    size = max(x.shape)
    rows, columns = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in range(2))
    return jnp.where(rows == columns, x, 0).sum(axis=int(x.shape[0] == 1), keepdims=True)


def _clear(ref: Any) -> None:
    ref[...] = jnp.zeros_like(ref)
