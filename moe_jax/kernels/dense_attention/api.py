"""The public function."""

from jaxtyping import Array, Float

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.dense_attention import reference, xla
from moe_jax.varying import vary_together


def dense_attention(
    queries: Float[Array, "batch seq heads d"],
    keys: Float[Array, "batch keys kv_heads d"],
    values: Float[Array, "batch keys kv_heads d_value"],
    span: Span,
    *,
    scale: float,
    sink: Float[Array, " heads"] | None = None,
    use_reference: bool = False,
) -> Float[Array, "batch seq heads d_value"]:
    """Spans express causality, packing, windows and caches. An empty span gives zeros.

    A `sink` is one more logit per head, whose value is zero.
    """
    attend = reference.attend if use_reference else xla.attend
    return attend(*vary_together((queries, keys, values, span, sink)), scale)
