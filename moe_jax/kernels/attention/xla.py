"""FlashAttention (Dao et al. 2022, arXiv:2205.14135) as XLA loops that skip unseen blocks."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array

from moe_jax.kernels.autodiff import with_backward_pass
from moe_jax.kernels.chunks import (
    MASKED,
    Masked,
    RunningSoftmax,
    Span,
    add_rows,
    even_chunk,
    find_baseline,
    over_chunks,
    slice_rows,
)
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.document_blocks import KEY_BLOCK, DocumentBlock, over_document_blocks
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.in_place import Slots
from moe_jax.kernels.matmuls import batched_product
from moe_jax.kernels.tags import tag


def padded_length(keys: int) -> int:
    """Of the mask, where a `Masked` stands for the span."""
    return round_up(keys, block_size(keys))


def _forward(
    queries: Array,
    keys: Array,
    values: Array,
    span: Span | Masked,
    sink: Array | None,
    scale: float,
    window: int | None,
) -> tuple[Array, Any]:
    """A `window`, where the spans keep to one, only sizes the blocks."""
    groups, block = keys.shape[2], block_size(keys.shape[1], window)
    blocks = _in_blocks(keys, block).mT, _in_blocks(values, block)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Any]:
        q, span = materialized(fold_heads(chunk[0], groups)), chunk[1]

        def add_block(start: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            k_t, v = (slice_rows(x, start // block, 1, axis=0)[0] for x in blocks)
            return add_keys(softmax, q, k_t, v, span.mask(start, block), scale)

        softmax = span.over_blocks(block, add_block, no_keys_yet(chunk[0], values, sink))
        results = softmax.output.astype(q.dtype), softmax.log_mass
        return None, tuple(unfold_heads(x, queries.shape[2]) for x in results)

    chunk_size = block_size(queries.shape[1], window)
    _, (output, log_mass) = over_chunks(attend_chunk, None, (queries, span), chunk_size)
    output, log_mass = tag((output, log_mass), "attention")
    return output, (queries, keys, values, span, sink, output, log_mass)


def _backward(scale: float, window: int | None, residuals: Any, doutput: Array) -> tuple[Any, ...]:
    """`x_t` is `x` transposed. A CPU's matmul is slow on an operand that it must transpose."""
    queries, keys, values, span, sink, output, log_mass = residuals
    groups, block = keys.shape[2], block_size(keys.shape[1], window)
    key_blocks = _in_blocks(keys, block)
    blocks = key_blocks, key_blocks.mT, _in_blocks(values, block).mT
    baseline = find_baseline(output, doutput)[..., None]

    def pull_back_chunk(dkv_t: Any, _: Array, chunk: Any) -> tuple[Any, Array]:
        span, (q, dout, log_mass, baseline) = chunk[0], (fold_heads(x, groups) for x in chunk[1:])
        q, q_t, dout, dout_t = materialized((q, q.mT, dout, dout.mT))

        def add_block(start: Array, state: Any) -> Any:
            (dq, dkeys_t, dvalues_t), index = state, start // block
            k, k_t, v_t = (slice_rows(x, index, 1, axis=0)[0] for x in blocks)
            probabilities = jnp.exp(_logits(q, k_t, span.mask(start, block), scale) - log_mass)
            dlogits = probabilities * (batched_product(dout, v_t) - baseline) * scale
            probabilities, dlogits = probabilities.astype(q.dtype), dlogits.astype(q.dtype)
            return (
                dq + batched_product(dlogits, k),
                add_rows(dkeys_t, index, batched_product(q_t, dlogits)[None], axis=0),
                add_rows(dvalues_t, index, batched_product(dout_t, probabilities)[None], axis=0),
            )

        dq, *dkv_t = span.over_blocks(block, add_block, (jnp.zeros_like(q, jnp.float32), *dkv_t))
        return dkv_t, unfold_heads(dq.astype(q.dtype), queries.shape[2])

    dkv_t, dqueries = over_chunks(
        pull_back_chunk,
        [jnp.zeros_like(x, jnp.float32) for x in blocks[1:]],
        (span, queries, doutput, log_mass, baseline),
        block_size(queries.shape[1], window),
    )
    dkeys, dvalues = (
        rearrange(x, "n b g d k -> b (n k) g d")[:, : keys.shape[1]].astype(keys.dtype)
        for x in dkv_t
    )
    dsink = None if sink is None else -(jnp.exp(sink[:, None] - log_mass) * baseline).sum((0, 1, 3))
    return dqueries, dkeys, dvalues, None, dsink


attend = with_backward_pass(_forward, _backward, static_argnums=(5, 6))


def attend_invariantly(
    qkv: list[Array], span: Span, origin: Array, sink: Array | None, scale: float
) -> Array:
    queries, keys, values = qkv

    def add_block(q: Array, block: DocumentBlock, softmax: RunningSoftmax) -> RunningSoftmax:
        k, v = (block.read(x).swapaxes(1, 2) for x in (keys, values))
        return add_keys(softmax, q, k.mT, v, block.mask, scale)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        own, span, origin = chunk
        add = partial(add_block, fold_heads(own, keys.shape[2]))
        softmax = over_document_blocks(span, origin, add, no_keys_yet(own, values, sink))
        return None, unfold_heads(softmax.output.astype(own.dtype), own.shape[2])

    chunk = even_chunk(queries.shape[1], KEY_BLOCK)
    return over_chunks(attend_chunk, None, (queries, span, origin), chunk)[1]


def block_size(length: int, window: int | None = None) -> int:
    most = 128 if length <= 512 else 256 if length <= 1024 else 512
    if window and device_class() == "cpu":  # A band wastes as many keys as its blocks are long.
        most = min(most, max(window // 2, 128))
    return length if length <= most else round_up(even_chunk(length, most), 16)


def no_keys_yet(queries: Array, values: Array | Slots, sink: Array | None) -> RunningSoftmax:
    q = fold_heads(queries, values.shape[2])
    zeros = jnp.zeros_like(q, jnp.float32, shape=(*q.shape[:3], values.shape[3]))
    # Starting above MASKED gives masked keys no weight even before a real one is seen.
    top, mass = zeros[..., :1] + MASKED / 2, zeros[..., :1]
    if sink is None:
        return RunningSoftmax(zeros, top, mass)
    sinks = fold_heads(jnp.broadcast_to(sink[:, None], (*queries.shape[:3], 1)), values.shape[2])
    return RunningSoftmax(zeros, jnp.maximum(top, sinks), mass + 1)


def add_keys(
    softmax: RunningSoftmax, q: Array, k_t: Array, v: Array, mask: Array, scale: float
) -> RunningSoftmax:
    logits = _logits(q, k_t, mask, scale)
    return softmax.add(logits, lambda weights: batched_product(weights.astype(v.dtype), v))


def _logits(q: Array, k_t: Array, mask: Array, scale: float) -> Array:
    mask = jnp.repeat(mask, q.shape[2] // mask.shape[1], axis=1)
    return jnp.where(mask[:, None], batched_product(q, k_t) * scale, MASKED)


def _in_blocks(x: Array, block: int) -> Array:
    x = pad_axis(x, 1, round_up(x.shape[1], block))
    return rearrange(x, "b (n k) g d -> n b g k d", k=block)


def fold_heads(x: Array, groups: int) -> Array:
    """Heads that share a key head become more rows of one matmul."""
    return rearrange(x, "b s (g r) d -> b g (s r) d", g=groups)


def unfold_heads(x: Array, heads: int) -> Array:
    return rearrange(x, "b g (s r) d -> b s (g r) d", r=heads // x.shape[1])
