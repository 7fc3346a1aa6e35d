"""Projections and norms that keep float32 where it matters."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.devices import by_token
from moe_jax.kernels.fp8 import Fp8
from moe_jax.kernels.matmuls import project
from moe_jax.kernels.tags import tag
from moe_jax.layers.layer import Init
from moe_jax.layers.lora import Adapter
from moe_jax.sharding import Layout, ShardedModule
from moe_jax.sharding.params import Splits


def inverse_rms(x: Float[Array, "*tokens d"], eps: float | Array) -> Float[Array, "*tokens 1"]:
    x = x.astype(jnp.float32)
    return lax.rsqrt(tag(jnp.mean(x * x, axis=-1, keepdims=True), "norms") + eps)


class Linear(ShardedModule):
    """Computes in the dtype of its input."""

    def __init__(
        self, d_in: int, d_out: int, init: Init, splits: Splits = (), *, bias: bool = False
    ) -> None:
        self.kernel = init.matrix((d_in, d_out), splits)
        self.bias = init.zeros((d_out,), splits[1:] or (None,), exact=True) if bias else None
        self.adapter: Adapter | None = nnx.data(None)
        self.fp8: Fp8 | None = None

    def __call__(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        return tag(self._add_bias(self._matmul(x)).astype(x.dtype), "projections")

    def in_float32(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        """The result before it is rounded."""
        return tag(self._add_bias(self._matmul(x)), "projections")

    def reduce(
        self, x: Float[Array, "batch seq own_inputs"], layout: Layout
    ) -> Float[Array, "batch own d_out"]:
        """Row-parallel: from a part of the gathered tokens' inputs to a device's own tokens."""
        if not layout.tensor:
            return self(x)
        y = layout.scatter_tokens(self._matmul(x).astype(x.dtype))
        return tag(self._add_bias(y).astype(x.dtype), "projections")

    def matrix(self) -> Float[Array, "d_in d_out"]:
        return self.kernel[...] if self.adapter is None else self.adapter.merged(self.kernel[...])

    def _matmul(self, x: Array) -> Array:
        if self.fp8:
            y = self.fp8.project(x, self.kernel[...]).astype(jnp.float32)
        else:
            y = project(x, self.kernel.get_value()).astype(jnp.float32)
        return y if self.adapter is None else y + self.adapter(x)

    def _add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, init: Init) -> None:
        self.gain, self.eps = nnx.Param(jnp.ones(width, init.param_dtype)), init.norm_eps

    def __call__(
        self, x: Float[Array, "*tokens width"], factor: Float[Array, "*tokens 1"] | float = 1.0
    ) -> Float[Array, "*tokens width"]:
        """The norm of `factor * x`. A positive factor matters only beside `eps`."""
        return by_token(self._normed, x, self.eps / factor**2)

    def _normed(self, x: Array, eps: float | Array) -> Array:
        wide = x.astype(jnp.float32)
        return (wide * inverse_rms(wide, eps) * self._scale()).astype(x.dtype)

    def _scale(self) -> Array:
        return self.gain[...]
