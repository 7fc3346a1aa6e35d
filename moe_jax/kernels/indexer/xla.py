"""Selection in chunks of queries, with a running top-k over the blocks they can see."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.kernels.chunks import Span, chunk_budget, even_chunk, over_chunks, slice_rows
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.document_blocks import KEY_BLOCK, DocumentBlock, over_document_blocks
from moe_jax.kernels.indexer.inputs import IndexInputs, all_scores
from moe_jax.kernels.indexer.tiled import TiledScores

KERNEL_CHUNK = 2048
"""Queries at a time, when a kernel keeps the heads' products out of memory."""


def select(index: IndexInputs, visible: Span, top_k: int, kernel: TiledScores | None) -> Array:
    batch, length, heads, _ = index.queries.shape
    num_entries = index.keys.shape[1]
    # Each merge sorts top_k scores again, so a block is many times that long.
    block = even_chunk(num_entries, max(8 * top_k, 256))
    keys = pad_axis(index.keys, 1, round_up(num_entries, block))
    visible = Span(visible.first, jnp.minimum(visible.stop, num_entries))

    def select_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        queries, weights, span = chunk

        def score_block(start: Array) -> Array:
            part = IndexInputs(queries, weights, slice_rows(keys, start, block))
            within = Span(span.first - start, span.stop - start)
            scores = kernel.scores(part, within) if kernel else all_scores(part)
            return rankable(scores, span.mask(start, block))

        def add_block(start: Array, best: Best) -> Best:
            return best.merge(score_block(start), start)

        if block == num_entries:
            return None, Best(*lax.top_k(score_block(jnp.int32(0)), top_k)).chosen
        return None, span.over_blocks(block, add_block, Best.empty(span, top_k)).chosen

    most = KERNEL_CHUNK if kernel else max(chunk_budget() // (batch * heads * block), 16)
    chunk = even_chunk(length, most)
    return over_chunks(select_chunk, None, (index.queries, index.weights, visible), chunk)[1]


def select_invariantly(index: IndexInputs, visible: Span, top_k: int) -> Array:
    block = round_up(top_k, KEY_BLOCK)

    def select_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        queries, weights, span = chunk

        def add_block(keys: DocumentBlock, best: Best) -> Best:
            scores = all_scores(IndexInputs(queries, weights, keys.read(index.keys)))
            return best.merge(rankable(scores, keys.mask), keys.start[:, None, None])

        nothing = Best.empty(span, top_k)
        return None, over_document_blocks(span, span.first, add_block, nothing, block).chosen

    chunk = even_chunk(index.queries.shape[1], KEY_BLOCK)
    return over_chunks(select_chunk, None, (index.queries, index.weights, visible), chunk)[1]


class Best(NamedTuple):
    scores: Array
    entries: Array

    @classmethod
    def empty(cls, span: Span, top_k: int) -> "Best":
        shape = (*span.first.shape, top_k)
        return cls(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))

    def merge(self, scores: Array, start: Array) -> "Best":
        # Earlier entries come first, so top_k gives them the ties.
        top_k = self.scores.shape[-1]
        scores, place = lax.top_k(jnp.concatenate([self.scores, scores], -1), top_k)
        kept = jnp.take_along_axis(self.entries, place, axis=-1, mode="clip")
        return Best(scores, jnp.where(place < top_k, kept, start + place - top_k))

    @property
    def chosen(self) -> Array:
        return jnp.where(self.scores == -jnp.inf, -1, self.entries)


def rankable(scores: Array, is_visible: Array) -> Array:
    scores = jnp.where(scores == 0, 0, scores)  # top_k ranks -0.0 below 0.0.
    return jnp.where(is_visible, scores, -jnp.inf)
