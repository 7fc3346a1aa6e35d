"""Selection in two levels: one indexer keeps blocks of entries, and later ones pick inside them.

Blocks are counted from a document's first entry. Neither level holds a score for every entry.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax._compat import standard_promotion
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.chunks import Span, chunk_budget, even_chunk, over_chunks
from moe_jax.kernels.common import round_up
from moe_jax.kernels.document_blocks import KEY_BLOCK, DocumentBlock, over_document_blocks
from moe_jax.kernels.indexer.inputs import IndexInputs, all_scores, sum_heads
from moe_jax.kernels.indexer.xla import Best, rankable
from moe_jax.kernels.support import Gathered
from moe_jax.kernels.tags import tag
from moe_jax.manual_axes import vary_together


@standard_promotion()
@partial(jax.jit, static_argnames=("count", "size"))
@jax.named_scope("indexer")
def select_blocks(
    index: IndexInputs, visible: Span, *, count: int, size: int
) -> Int[Array, "batch seq count"]:
    """The blocks of `size` entries whose best scores are highest: in rising order, after any -1.

    The block of a query's latest entry is always among them.
    """
    index, visible = vary_together((lax.stop_gradient(index), visible))
    at_a_time = round_up(count, KEY_BLOCK) * size

    def select_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        queries, weights, span = chunk
        first, stop = (bound[..., None] for bound in span)

        def add_blocks(keys: DocumentBlock, best: Best) -> Best:
            scores = all_scores(IndexInputs(queries, weights, keys.read(index.keys)))
            start = keys.start[:, None, None]
            scores = jnp.where(start + jnp.arange(at_a_time) == stop - 1, jnp.inf, scores)
            by_block = rankable(scores, keys.mask).reshape(*span.first.shape, -1, size)
            return best.merge(by_block.max(-1), (start - first) // size)

        best = over_document_blocks(
            span, span.first, add_blocks, Best.empty(span, count), at_a_time
        )
        return None, jnp.sort(best.chosen)

    chunk = _chunk(index, at_a_time * index.weights.shape[2])
    blocks = over_chunks(select_chunk, None, (index.queries, index.weights, visible), chunk)[1]
    return tag(blocks, "selection")


@standard_promotion()
@partial(jax.jit, static_argnames=("top_k", "size"))
@jax.named_scope("indexer")
def select_in_blocks(
    index: IndexInputs,
    visible: Span,
    blocks: Int[Array, "batch seq count"],
    *,
    top_k: int,
    size: int,
) -> Int[Array, "batch seq top_k"]:
    """As `select_entries`, among the entries of `select_blocks`. It reads no others."""
    index, visible, blocks = vary_together((lax.stop_gradient(index), visible, blocks))

    def select_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        queries, weights, span, blocks = chunk
        first, stop = (bound[..., None] for bound in span)
        entries = first + lax.collapse(blocks[..., None] * size + jnp.arange(size), 2)
        keys = Gathered(entries, (first <= entries) & (entries < stop))
        scores = sum_heads(keys.dot(queries, keys.read(index.keys)), weights)
        scores, place = lax.top_k(rankable(scores, keys.mask), top_k)
        return None, Best(scores, jnp.take_along_axis(entries, place, -1, mode="clip")).chosen

    chunk = _chunk(index, blocks.shape[2] * size * max(index.queries.shape[2:]))
    operands = index.queries, index.weights, visible, blocks
    return tag(over_chunks(select_chunk, None, operands, chunk)[1], "selection")


def _chunk(index: IndexInputs, per_query: int) -> int:
    batch, length, _ = index.weights.shape
    most = KEY_BLOCK if is_batch_invariant() else 512
    return even_chunk(length, min(chunk_budget() // (batch * per_query), most))
