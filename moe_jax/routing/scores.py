"""Logits to scores."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def sqrt_softplus(logits: Array) -> Array:
    # Far below zero the softplus underflows and the root's gradient is NaN; there it is e^z.
    tail = logits < -30
    return jnp.where(
        tail,
        jnp.exp(jnp.where(tail, logits, 0) / 2),
        jnp.sqrt(jax.nn.softplus(jnp.where(tail, 0, logits))),
    )


SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": sqrt_softplus,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
}
SIGNED_SCORES = ("tanh", "gelu", "leaky_relu")


@jax.custom_jvp
def normalize(values: Float[Array, "*tokens n"]) -> Float[Array, "*tokens n"]:
    """`values / (sum + 1e-20)`, and zero where the sum is zero."""
    total = values.sum(-1, keepdims=True)
    # A true division makes a lone weight exactly 1, so that rounding decides no drop.
    return jnp.where(total == 0, 0, values / (total + 1e-20))


@normalize.defjvp
def _normalize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (values,), (tangent,) = primals, tangents
    shares, scale = normalize(values), reciprocal(values.sum(-1, keepdims=True))
    return shares, scale * (tangent - shares * tangent.sum(-1, keepdims=True))


@jax.custom_jvp
def reciprocal(total: Array) -> Array:
    """`1 / (total + 1e-20)`, and zero where the total is zero."""
    return jnp.where(total == 0, 0, 1 / (total + 1e-20))


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The automatic rule squares the result first, which overflows for tiny totals.
    result = reciprocal(*primals)
    return result, -result * (result * tangents[0])
