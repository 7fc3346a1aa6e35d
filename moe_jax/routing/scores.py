"""From a token to its scores: the gating matmul, the score functions, and normalising."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax._compat import standard_promotion
from moe_jax.kernels.devices import by_token
from moe_jax.kernels.matmuls import exact_project, project


def gating_matmul(x: Array, kernel: Array, dtype: str) -> Array:
    """`x @ kernel` in "float32", "float64" or "float8"."""
    if dtype == "float32" and x.dtype == kernel.dtype == jnp.bfloat16:
        return project(x, kernel)  # Their products are exact in float32, in which it sums.
    if dtype == "float32":
        return exact_project(x, kernel.astype(jnp.float32))
    wide = jax.dtypes.canonicalize_dtype("float64" if dtype == "float64" else "float32")
    return _matmul_in(dtype, x.astype(wide), kernel.astype(wide))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matmul_in(dtype: str, x: Array, kernel: Array) -> Array:
    if dtype == "float64":
        with jax.enable_x64(True):
            return (x.astype(jnp.float64) @ kernel.astype(jnp.float64)).astype(x.dtype)
    (x, x_scale), (kernel, kernel_scale) = _quantize(x, -1), _quantize(kernel, 0)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32) * x_scale * kernel_scale


@_matmul_in.defjvp
@standard_promotion()
def _straight_through(dtype: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    exact = partial(jnp.matmul, precision=lax.Precision.HIGHEST)  # Accelerators round by default.
    return _matmul_in(dtype, *primals), jax.jvp(exact, primals, tangents)[1]


def _quantize(x: Array, axis: int) -> tuple[Array, Array]:
    """A scale per token or per expert: one per tensor would tie a token to its batch."""
    largest = float(jnp.finfo(jnp.float8_e4m3fn).max)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-30) / largest
    return (x / scale).astype(jnp.float8_e4m3fn), scale


def sqrt_softplus(logits: Array) -> Array:
    # Far below zero the softplus underflows and the root's gradient is NaN; there it is e^z.
    tail = logits < -30
    return jnp.where(
        tail,
        jnp.exp(jnp.where(tail, logits, 0) / 2),
        jnp.sqrt(jax.nn.softplus(jnp.where(tail, 0, logits))),
    )


class Score(NamedTuple):
    """A function from logits to scores, and what is known of its values."""

    function: Callable[[Array], Array]
    signed: bool = False
    within_0_and_1: bool = False
    keeps_order: bool = False
    """Whether a token's experts rank by score as they do by logit."""


SCORES = {
    "softmax": Score(partial(by_token, jax.nn.softmax), within_0_and_1=True, keeps_order=True),
    "sigmoid": Score(jax.nn.sigmoid, within_0_and_1=True, keeps_order=True),
    "sqrtsoftplus": Score(sqrt_softplus, keeps_order=True),
    "relu": Score(jax.nn.relu),
    "tanh": Score(jnp.tanh, signed=True),
    "gelu": Score(partial(jax.nn.gelu, approximate=False), signed=True),
    "leaky_relu": Score(jax.nn.leaky_relu, signed=True),
}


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
