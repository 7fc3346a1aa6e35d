"""The public function."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.attention import cache, reference, xla
from moe_jax.kernels.attention.causal import Causal, CausalKernel
from moe_jax.kernels.attention.checks import check_heads, logit_scale
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, Kernel
from moe_jax.kernels.in_place import Slots
from moe_jax.manual_axes import vary_together


@standard_promotion()
@jax.named_scope("dense_attention")
def dense_attention(
    queries: Float[Array, "batch seq heads d"],
    keys: Float[Array, "batch keys kv_heads d"] | Slots,
    values: Float[Array, "batch keys kv_heads d_value"] | Slots,
    span: Span,
    *,
    scale: float | None = None,
    sink: Float[Array, " heads"] | None = None,
    causal: Causal | None = None,
    origin: Int[Array, "batch seq"] | None = None,
    implementation: Implementation | Kernel | None = None,
) -> Float[Array, "batch seq heads d_value"]:
    """FlashAttention (MHA, GQA or MQA) in which each query sees one contiguous run of keys.

    Args:
        queries: [batch, seq, heads, d].
        keys: [batch, keys, kv_heads, d], where `kv_heads` divides `heads`.
        values: [batch, keys, kv_heads, d_value].
        span: each query's keys, which expresses causality, packing, windows and KV caches.
            Its bounds broadcast to [batch, seq]. An empty span gives zeros.
        scale: of the logits; None is `d ** -0.5`.
        sink: [heads], one more logit in each softmax, whose value is zero.
        causal: the same spans in a form that lets kernels do without a mask.
        origin: for batch invariance, the first key of each query's document, where a span may
            start after it.
        implementation: a kernel's name, which runs or raises; None picks one for the device.

    Returns:
        [batch, seq, heads, d_value] in the queries' dtype.
    """
    cached = (keys, values) if isinstance(keys, Slots) and isinstance(values, Slots) else None
    keys, values = (x[...] if isinstance(x, Slots) else x for x in (keys, values))
    check_heads(queries, keys, values, sink)
    require(isinstance(span, Span), f"span must be a Span(first, stop), got {type(span).__name__}")
    span, scale = span.within(keys.shape[1], queries.shape[:2]), logit_scale(scale, queries)
    if not (queries.size and values.size):
        return jnp.zeros_like(queries, shape=(*queries.shape[:3], values.shape[3]))
    queries = jnp.asarray(queries)
    keys, values = jnp.asarray(keys, queries.dtype), jnp.asarray(values, queries.dtype)
    sink = None if sink is None else jnp.asarray(sink, jnp.float32)
    queries, keys, values, span, sink = vary_together((queries, keys, values, span, sink))
    if is_batch_invariant():
        origin = span.first if origin is None else origin
        return xla.attend_invariantly([queries, keys, values], span, origin, sink, scale)
    if implementation == "reference":
        return reference.attend(queries, keys, values, span, sink, scale)

    def attend(kernel: Any, qkv: list[Array], span: Span, sink: Array | None) -> Array:
        is_default = implementation is None and isinstance(kernel, CausalKernel)
        if is_default and kernel.wastes_work(queries.shape[1], causal):
            kernel.require_support("there are too few queries")
        if kernel is None and cached:
            return cache.attend(qkv[0], *cached, span, sink, scale)
        if kernel is None:
            return xla.attend(qkv[0], qkv[1], qkv[2], span, sink, scale, causal and causal.window)
        kernel.require_dtype(queries.dtype)
        return kernel.attend(qkv, span, sink, scale, causal)

    return run_chosen(
        "dense_attention", implementation, attend, [queries, keys, values], span, sink
    )
