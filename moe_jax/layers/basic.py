"""Projections and norms that keep float32 where it matters."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from moe_jax.documents import Documents, find_documents
from moe_jax.errors import require
from moe_jax.kernels.products import project


def init_matrix(rngs: nnx.Rngs, shape: tuple[int, ...], dtype: DTypeLike) -> nnx.Param:
    """Normal, with a variance of one over the fan-in, which is the last axis but one."""
    values = jax.random.normal(rngs.params(), shape, jnp.float32) * shape[-2] ** -0.5
    return nnx.Param(values.astype(dtype))


def layer_input(
    x: ArrayLike, segment_ids: ArrayLike | None, d_model: int, dtype: DTypeLike | None = None
) -> tuple[Float[Array, "batch seq d_model"], Documents]:
    """Checks `x`, and zeroes its padding, where even a NaN must reach no real token."""
    x = jnp.asarray(x, dtype)
    require(
        x.ndim == 3 and x.shape[-1] == d_model and x.size,
        f"x must be [batch, seq, {d_model}] with at least one token, got {x.shape}",
    )
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be floating-point, got {x.dtype}")
    documents = find_documents(segment_ids, x.shape[:2])
    return x if segment_ids is None else jnp.where(documents.real[..., None], x, 0), documents


def rms(x: Array, eps: float) -> Array:
    """`x` over its root mean square, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class Linear(nnx.Module):
    """Computes in the dtype of its input."""

    def __init__(
        self, d_in: int, d_out: int, *, bias: bool = False, param_dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.kernel = init_matrix(rngs, (d_in, d_out), param_dtype)
        self.bias = nnx.Param(jnp.zeros(d_out, param_dtype)) if bias else None

    def __call__(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        return self.in_float32(x).astype(x.dtype)

    def in_float32(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        """The result before it is rounded."""
        y = project(x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, *, eps: float, param_dtype: DTypeLike) -> None:
        self.gain = nnx.Param(jnp.ones(width, param_dtype))
        self.eps = eps

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return (rms(x, self.eps) * self.gain[...]).astype(x.dtype)
