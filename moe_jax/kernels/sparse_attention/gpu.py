"""Sparse attention on Hopper: the rows of one table that each query reads.

All heads share their keys, so 64 heads of one query are the rows of each matmul, and the
kernels in gpu_kernels.py walk through that query's keys in blocks of 64.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import GPU_DTYPES, pad_to_multiples, round_up
from moe_jax.kernels.sparse_attention import gpu_kernels
from moe_jax.kernels.sparse_attention.gpu_kernels import BLOCK, Walk
from moe_jax.kernels.sparse_attention.operands import Attended, Operands
from moe_jax.kernels.sparse_attention.padded import PaddedPasses


@dataclasses.dataclass(frozen=True)
class Kernels(PaddedPasses):
    gather_width: int = 256
    """The columns of a block of keys that are in flight at a time."""

    name, dtypes, head_multiple = "gpu", GPU_DTYPES, BLOCK

    def tiled_forward(self, operands: Operands, *, scale: float) -> Attended:
        table, shape = self._table(operands), operands.queries.shape
        output, *masses = gpu_kernels.forward(
            operands.queries.reshape(-1, BLOCK, shape[3]),
            operands.sink.reshape(-1, BLOCK),
            table,
            _walk(operands),
            scale=scale,
            window_blocks=round_up(operands.window, BLOCK) // BLOCK,
            gather_width=self.gather_width,
        )
        return Attended(output.reshape(shape), *(x.reshape(shape[:3]) for x in masses))

    def tiled_backward(
        self, operands: Operands, log_mass: Array, baseline: Array, doutput: Array, *, scale: float
    ) -> tuple[Array, Array, Array | None]:
        batch, _, _, width = shape = operands.queries.shape
        dqueries, dtable = gpu_kernels.backward(
            operands.queries.reshape(-1, BLOCK, width),
            doutput.reshape(-1, BLOCK, width),
            log_mass.reshape(-1, BLOCK),
            baseline.reshape(-1, BLOCK),
            self._table(operands),
            _walk(operands),
            scale=scale,
            gather_width=self.gather_width,
        )
        rows = operands.window_kv.shape[1]
        dwindow, dentries = jnp.split(dtable.reshape(batch, -1, width), [rows], axis=1)
        return dqueries.reshape(shape), dwindow, None if operands.entries is None else dentries

    def _table(self, operands: Operands) -> Array:
        """Each row of the batch in turn: its window's rows, then its entries."""
        parts = [x for x in (operands.window_kv, operands.entries) if x is not None]
        table = lax.collapse(jnp.concatenate(parts, axis=1), 0, 2)
        self.require_support("its heads are at most 512 wide" * (table.shape[1] > 512))
        self.require_support("the keys would pass 2**31 elements" * (table.size >= 2**31))
        return table


def _walk(operands: Operands) -> Walk:
    (batch, window_rows, _), support = operands.window_kv.shape, operands.support
    entry_rows = 0 if operands.entries is None else operands.entries.shape[1]
    first_row = jnp.arange(batch, dtype=jnp.int32)[:, None] * (window_rows + entry_rows)
    first, stop = operands.window_span
    rows = first[..., None] + jnp.arange(round_up(operands.window, BLOCK), dtype=jnp.int32)
    listed = jnp.where(rows < stop[..., None], first_row[..., None] + rows, -1)
    length = jnp.full_like(first, listed.shape[2])

    span, first_entry = Span(*[jnp.zeros_like(first)] * 2), first_row + window_rows
    if isinstance(support, Span):
        span = Span(first_entry + support.first, first_entry + support.stop)
        length += jnp.maximum(support.stop - support.first, 0)
    elif support is not None:
        chosen = jnp.where(support.valid, first_entry[..., None] + support.indices, -1)
        listed = jnp.concatenate([listed, pad_to_multiples(chosen, BLOCK, value=-1)], axis=2)
        length += jnp.max(support.valid * jnp.arange(1, chosen.shape[2] + 1), axis=2, initial=0)
    per_query = (x.ravel().astype(jnp.int32) for x in (*span, -(-length // BLOCK)))
    return Walk(lax.collapse(listed, 0, 2).astype(jnp.int32), *per_query)
