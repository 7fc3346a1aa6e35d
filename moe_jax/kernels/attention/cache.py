"""Attention over a KV cache, which reads only the blocks that a query sees, where they lie."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from moe_jax.kernels.attention import xla
from moe_jax.kernels.chunks import MASKED, RunningSoftmax, Span, over_chunks
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.in_place import Slots
from moe_jax.kernels.matmuls import einsum

CPU_BLOCK = 128


def attend(
    queries: Array, keys: Slots, values: Slots, span: Span, sink: Array | None, scale: float
) -> Array:
    (batch, length, heads, _), (_, capacity, groups, _) = queries.shape, keys.shape
    is_cpu = device_class() == "cpu"
    block = min(capacity, CPU_BLOCK) if is_cpu else xla.block_size(capacity)

    def attend_row(inputs: tuple[Array, Array, Span]) -> Array:
        row, query, span = inputs[0], inputs[1][None], Span(*(x[None] for x in inputs[2]))
        # Each head gets zeros for the other heads' keys. One wide matmul on the cache as it lies
        # takes half the time of transposing it for many small ones.
        is_own = jnp.arange(heads)[:, None, None] * groups // heads == jnp.arange(groups)[:, None]
        wide = jnp.where(is_own, query[0, 0, :, None], 0).reshape(heads, -1)

        def add_block(start: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            first, mask = _within(capacity, span, start, block)
            k, v = (x.block(first, block, row).astype(wide.dtype) for x in (keys, values))
            k, v = k.reshape(block, -1), v.reshape(block, -1)

            def mix(weights: Array) -> Array:
                mixed = einsum("hk,kc->hc", weights.astype(v.dtype), v)
                return mixed.reshape(heads, groups, -1).sum(1, where=is_own)

            logits = einsum("hc,kc->hk", wide, k) * scale
            return softmax.add(jnp.where(mask[0], logits, MASKED), mix)

        start = RunningSoftmax(
            *(x.reshape(heads, -1) for x in xla.no_keys_yet(query, values, sink))
        )
        return span.over_blocks(block, add_block, start).output.astype(query.dtype)[None]

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        own, span = chunk
        q = materialized(xla.fold_heads(own, groups))

        def add_block(start: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            first, mask = _within(capacity, span, start, block)
            k, v = (x.block(first, block).swapaxes(1, 2).astype(own.dtype) for x in (keys, values))
            return xla.add_keys(softmax, q, k.mT, v, mask, scale)

        softmax = span.over_blocks(block, add_block, xla.no_keys_yet(own, values, sink))
        return None, xla.unfold_heads(softmax.output.astype(own.dtype), heads)

    if is_cpu and length == 1:  # Row by row, so that none pays for a longer one.
        return lax.map(attend_row, (jnp.arange(batch, dtype=jnp.int32), queries, span))
    return over_chunks(attend_chunk, None, (queries, span), xla.block_size(length))[1]


def _within(
    capacity: int, span: Span, start: Array, block: int
) -> tuple[Array, Bool[Array, "batch seq block"]]:
    """The last block overlaps the one before, and masks the keys that they share."""
    first = jnp.minimum(start, capacity - block)
    return first, Span(jnp.maximum(span.first, start), span.stop).mask(first, block)
