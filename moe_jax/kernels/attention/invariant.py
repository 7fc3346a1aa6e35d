"""The forward pass for batch invariance."""

from functools import partial
from typing import Any

from jaxtyping import Array

from moe_jax.kernels.anchored import KEY_BLOCK, Anchored, over_anchored_blocks
from moe_jax.kernels.attention.xla import add_keys, fold_heads, no_keys_yet, unfold_heads
from moe_jax.kernels.chunks import Span, even_chunk, over_chunks
from moe_jax.kernels.softmax import RunningSoftmax


def attend(qkv: list[Array], span: Span, origin: Array, sink: Array | None, scale: float) -> Array:
    queries, keys, values = qkv

    def add_block(q: Array, block: Anchored, softmax: RunningSoftmax) -> RunningSoftmax:
        k, v = (block.read(x).swapaxes(1, 2) for x in (keys, values))
        return add_keys(softmax, q, k, v, block.mask, scale)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        own, span, origin = chunk
        add = partial(add_block, fold_heads(own, keys.shape[2]))
        softmax = over_anchored_blocks(span, origin, add, no_keys_yet(own, values, sink))
        return None, unfold_heads(softmax.output.astype(own.dtype), own.shape[2])

    chunk = even_chunk(queries.shape[1], KEY_BLOCK)
    return over_chunks(attend_chunk, None, (queries, span, origin), chunk)[1]
