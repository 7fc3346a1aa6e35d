"""The public function."""

from typing import Any

import jax
from jaxtyping import Array, Float, Int

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.attention import invariant, reference, xla
from moe_jax.kernels.attention.causal import Causal, CausalKernel
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, Kernel
from moe_jax.manual_axes import vary_together


@jax.named_scope("dense_attention")
def dense_attention(
    queries: Float[Array, "batch seq heads d"],
    keys: Float[Array, "batch keys kv_heads d"],
    values: Float[Array, "batch keys kv_heads d_value"],
    span: Span,
    *,
    scale: float,
    sink: Float[Array, " heads"] | None = None,
    causal: Causal | None = None,
    origin: Int[Array, "batch seq"] | None = None,
    implementation: Implementation | Kernel | None = None,
) -> Float[Array, "batch seq heads d_value"]:
    """Spans express causality, packing, windows and caches. An empty span gives zeros.

    A `sink` is one more logit per head, whose value is zero. `causal` describes the same spans
    in a form that lets kernels do without a mask. Batch invariance needs `origin`, the
    first key of each query's document, where a span may start after it.
    """
    queries, keys, values, span, sink = vary_together((queries, keys, values, span, sink))
    if is_batch_invariant():
        origin = span.first if origin is None else origin
        return invariant.attend([queries, keys, values], span, origin, sink, scale)
    if implementation == "reference":
        return reference.attend(queries, keys, values, span, sink, scale)

    def attend(kernel: Any, qkv: list[Array], span: Span, sink: Array | None) -> Array:
        is_default = implementation is None and isinstance(kernel, CausalKernel)
        if is_default and kernel.wastes_work(queries.shape[1], causal):
            kernel.require_support("there are too few queries")
        if kernel is None:
            return xla.attend(qkv[0], qkv[1], qkv[2], span, sink, scale)
        kernel.require_dtype(queries.dtype)
        return kernel.attend(qkv, span, sink, scale, causal)

    return run_chosen(
        "dense_attention", implementation, attend, [queries, keys, values], span, sink
    )
