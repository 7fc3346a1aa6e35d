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
    over_chunks,
    slice_rows,
)
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.document_blocks import KEY_BLOCK, DocumentBlock, over_document_blocks
from moe_jax.kernels.in_place import Slots
from moe_jax.kernels.matmuls import einsum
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
) -> tuple[Array, Any]:
    groups, block = keys.shape[2], block_size(keys.shape[1])
    all_keys, all_values = _by_head(keys, block), _by_head(values, block)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Any]:
        q, span = fold_heads(chunk[0], groups), chunk[1]

        def add_block(start: Array, softmax: RunningSoftmax) -> RunningSoftmax:
            k, v = (slice_rows(x, start, block, axis=2) for x in (all_keys, all_values))
            return add_keys(softmax, q, k, v, span.mask(start, block), scale)

        softmax = span.over_blocks(block, add_block, no_keys_yet(chunk[0], values, sink))
        results = softmax.output.astype(q.dtype), softmax.log_mass
        return None, tuple(unfold_heads(x, queries.shape[2]) for x in results)

    chunk_size = block_size(queries.shape[1])
    _, (output, log_mass) = over_chunks(attend_chunk, None, (queries, span), chunk_size)
    output, log_mass = tag((output, log_mass), "attention")
    return output, (queries, keys, values, span, sink, output, log_mass)


def _backward(scale: float, residuals: Any, doutput: Array) -> tuple[Any, ...]:
    queries, keys, values, span, sink, output, log_mass = residuals
    groups, block = keys.shape[2], block_size(keys.shape[1])
    all_keys, all_values = _by_head(keys, block), _by_head(values, block)
    baseline = jnp.sum(output.astype(jnp.float32) * doutput, axis=-1, keepdims=True)

    def pull_back_chunk(dkv: Any, _: Array, chunk: Any) -> tuple[Any, Array]:
        span, (q, dout, log_mass, baseline) = chunk[0], (fold_heads(x, groups) for x in chunk[1:])

        def add_block(start: Array, state: Any) -> Any:
            dq, dkeys, dvalues = state
            k, v = (slice_rows(x, start, block, axis=2) for x in (all_keys, all_values))
            probabilities = jnp.exp(_logits(q, k, span.mask(start, block), scale) - log_mass)
            dlogits = probabilities * (einsum("bgqd,bgkd->bgqk", dout, v) - baseline) * scale
            probabilities, dlogits = probabilities.astype(q.dtype), dlogits.astype(q.dtype)
            return (
                dq + einsum("bgqk,bgkd->bgqd", dlogits, k),
                add_rows(dkeys, start, einsum("bgqk,bgqd->bgkd", dlogits, q), axis=2),
                add_rows(dvalues, start, einsum("bgqk,bgqd->bgkd", probabilities, dout), axis=2),
            )

        dq, *dkv = span.over_blocks(block, add_block, (jnp.zeros_like(q, jnp.float32), *dkv))
        return dkv, unfold_heads(dq.astype(q.dtype), queries.shape[2])

    dkv, dqueries = over_chunks(
        pull_back_chunk,
        [jnp.zeros_like(x, jnp.float32) for x in (all_keys, all_values)],
        (span, queries, doutput, log_mass, baseline),
        block_size(queries.shape[1]),
    )
    dkeys, dvalues = (x.swapaxes(1, 2)[:, : keys.shape[1]].astype(keys.dtype) for x in dkv)
    dsink = None if sink is None else -(jnp.exp(sink[:, None] - log_mass) * baseline).sum((0, 1, 3))
    return dqueries, dkeys, dvalues, None, dsink


attend = with_backward_pass(_forward, _backward, static_argnums=(5,))


def attend_invariantly(
    qkv: list[Array], span: Span, origin: Array, sink: Array | None, scale: float
) -> Array:
    queries, keys, values = qkv

    def add_block(q: Array, block: DocumentBlock, softmax: RunningSoftmax) -> RunningSoftmax:
        k, v = (block.read(x).swapaxes(1, 2) for x in (keys, values))
        return add_keys(softmax, q, k, v, block.mask, scale)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        own, span, origin = chunk
        add = partial(add_block, fold_heads(own, keys.shape[2]))
        softmax = over_document_blocks(span, origin, add, no_keys_yet(own, values, sink))
        return None, unfold_heads(softmax.output.astype(own.dtype), own.shape[2])

    chunk = even_chunk(queries.shape[1], KEY_BLOCK)
    return over_chunks(attend_chunk, None, (queries, span, origin), chunk)[1]


def block_size(length: int) -> int:
    return even_chunk(length, 128 if length <= 512 else 256 if length <= 1024 else 512)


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
    softmax: RunningSoftmax, q: Array, k: Array, v: Array, mask: Array, scale: float
) -> RunningSoftmax:
    logits = _logits(q, k, mask, scale)
    return softmax.add(
        logits, lambda weights: einsum("bgqk,bgkd->bgqd", weights.astype(v.dtype), v)
    )


def _logits(q: Array, k: Array, mask: Array, scale: float) -> Array:
    mask = jnp.repeat(mask, q.shape[2] // mask.shape[1], axis=1)
    return jnp.where(mask[:, None], einsum("bgqd,bgkd->bgqk", q, k) * scale, MASKED)


def _by_head(x: Array, block: int) -> Array:
    return pad_axis(x, 1, round_up(x.shape[1], block)).swapaxes(1, 2)


def fold_heads(x: Array, groups: int) -> Array:
    """Heads that share a key head become more rows of one matmul."""
    return rearrange(x, "b s (g r) d -> b g (s r) d", g=groups)


def unfold_heads(x: Array, heads: int) -> Array:
    return rearrange(x, "b g (s r) d -> b s (g r) d", r=heads // x.shape[1])
