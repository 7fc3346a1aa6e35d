"""The compressed entries that a chunk of queries reads, gathered or as a masked block.

Attention and the indexer's loss need the same three matmuls with either form.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.chunks import Masked, Span, add_rows, chunk_budget, even_chunk, slice_rows
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.matmuls import einsum

Carry = TypeVar("Carry")

MASK_UP_TO = 6
"""With at most this many entries per selected one, a masked matmul beats the gather."""
MASKED_BLOCK = 1024
"""Over twice as many entries are masked in blocks, so that those in the future are skipped."""


class Block(NamedTuple):
    """Consecutive rows of a table, shared by the chunk's queries."""

    start: Array
    mask: Bool[Array, "batch seq keys"]

    def read(self, table: Float[Array, "batch rows d"]) -> Float[Array, "batch keys d"]:
        return slice_rows(table, self.start, self.mask.shape[-1])

    def dot(self, heads: Array, keys: Array) -> Float[Array, "batch seq heads keys"]:
        return einsum("bqhd,bkd->bqhk", heads, keys)

    def mix(self, weights: Array, keys: Array) -> Float[Array, "batch seq heads d"]:
        return einsum("bqhk,bkd->bqhd", weights.astype(keys.dtype), keys)

    def scatter(self, table: Array, weights: Array, heads: Array) -> Array:
        """Adds to each key's row the weighted sum of the heads that read it."""
        rows = einsum("bqhk,bqhd->bkd", weights.astype(heads.dtype), heads)
        return add_rows(table, self.start, rows)


class Gathered(NamedTuple):
    """Rows of a table that each query chose for itself."""

    indices: Int[Array, "batch seq keys"]
    mask: Bool[Array, "batch seq keys"]

    def read(self, table: Float[Array, "batch rows d"]) -> Float[Array, "batch seq keys d"]:
        return table.at[self._index(table)].get(mode="fill", fill_value=0)

    def dot(self, heads: Array, keys: Array) -> Float[Array, "batch seq heads keys"]:
        return einsum("bqhd,bqkd->bqhk", heads, keys)

    def mix(self, weights: Array, keys: Array) -> Float[Array, "batch seq heads d"]:
        return einsum("bqhk,bqkd->bqhd", weights.astype(keys.dtype), keys)

    def scatter(self, table: Array, weights: Array, heads: Array) -> Array:
        rows = einsum("bqhk,bqhd->bqkd", weights.astype(heads.dtype), heads)
        return table.at[self._index(table)].add(rows, mode="drop")

    def _index(self, table: Array) -> tuple[Array, Array]:
        rows = jnp.arange(len(table))[:, None, None]
        return rows, jnp.where(self.mask, self.indices, table.shape[1])


Keys = Block | Gathered


class Selected(NamedTuple):
    """Indices with their validity, so that the zeros of a padded chunk select nothing."""

    indices: Int[Array, "batch seq k"]
    valid: Bool[Array, "batch seq k"]

    @property
    def bounds(self) -> Span:
        first = self.indices.min(-1, where=self.valid, initial=jnp.iinfo(jnp.int32).max)
        return Span(first, self.indices.max(-1, where=self.valid, initial=-1) + 1)


Support = Selected | Span


def as_support(visible: Array | Span, num_entries: int) -> Support:
    if isinstance(visible, Span):
        return Span(jnp.maximum(visible.first, 0), jnp.minimum(visible.stop, num_entries))
    return Selected(visible, (visible >= 0) & (visible < num_entries))


def without_repeats(indices: Int[Array, "*queries k"]) -> Int[Array, "*queries k"]:
    """In falling order, with -1 in place of each repeat."""
    indices = -jnp.sort(-indices)
    is_repeat = jnp.pad(
        indices[..., 1:] == indices[..., :-1], [(0, 0)] * (indices.ndim - 1) + [(1, 0)]
    )
    return jnp.where(is_repeat, -1, indices)


def dense_mask(support: Support, num_entries: int) -> Bool[Array, "batch seq entries"]:
    if isinstance(support, Span):
        return support.mask(0, num_entries)
    batch, query, _ = jnp.indices(support.indices.shape, sparse=True)
    columns = jnp.where(support.valid, support.indices, num_entries)
    mask = jnp.zeros((*columns.shape[:2], num_entries), bool)
    return mask.at[batch, query, columns].set(True, mode="drop")


class Tiling(NamedTuple):
    chunk: int
    """Queries at a time."""
    block: int
    """Entries at a time."""
    gather: bool
    entries: int
    """Of a padded table."""

    def pad(self, table: Array) -> Array:
        return table if self.gather else pad_axis(table, 1, self.entries)


def plan_tiling(
    queries: tuple[int, ...], support: Support | None, num_entries: int, window: int = 0
) -> Tiling:
    """For queries of shape [batch, seq, heads, d]."""
    batch, length, heads, width = queries
    block, gather = num_entries, False
    if isinstance(support, Span):
        block = even_chunk(num_entries, 256)
    elif support is not None and num_entries > MASK_UP_TO * support.indices.shape[-1]:
        block, gather = support.indices.shape[-1], True
    elif num_entries > 2 * MASKED_BLOCK:
        block = even_chunk(num_entries, MASKED_BLOCK)
    per_query = max(heads * max(block, 2 * window, width), block * width * gather)
    # With few heads a gather is bound by memory, so its rows should stay in a CPU's cache.
    fewest = 4 if gather and heads < 32 else 16
    chunk = min(max(chunk_budget() // (batch * per_query), fewest), 512)
    if window and device_class() == "cpu":  # A band wastes as many keys as its chunk is long.
        chunk = min(chunk, max(window // 2, 32))
    return Tiling(even_chunk(length, chunk), block, gather, round_up(num_entries, block or 1))


def over_support(
    support: Support, tiling: Tiling, body: Callable[[Keys, Carry], Carry], carry: Carry
) -> Carry:
    """Folds `body` over a chunk's entries, in tables padded by `tiling`."""
    size = tiling.block
    if isinstance(support, Span):
        span = support
        return span.over_blocks(size, lambda i, c: body(Block(i, span.mask(i, size)), c), carry)
    if tiling.gather:
        return body(Gathered(*support), carry)
    mask = dense_mask(support, tiling.entries)
    if size == tiling.entries:
        return body(Block(jnp.int32(0), mask), carry)
    masked = Masked(support.bounds, mask)
    return masked.over_blocks(size, lambda i, c: body(Block(i, masked.mask(i, size)), c), carry)
