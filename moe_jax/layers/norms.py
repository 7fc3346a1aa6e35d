"""The norms that a model may have in place of the plain `RMSNorm`, and their table."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from moe_jax.layers.layer import Init
from moe_jax.layers.linear import RMSNorm, inverse_rms


def rms_normalize(x: Array, eps: float | Array) -> Array:
    """An RMSNorm without a gain, in float32."""
    wide = x.astype(jnp.float32)
    return wide * inverse_rms(wide, eps)


class ZeroCenteredRMSNorm(RMSNorm):
    """Scales by `1 + gain`. The sum is never stored, since bfloat16 would round a small gain."""

    def __init__(self, width: int, init: Init) -> None:
        self.gain, self.eps = nnx.Param(jnp.zeros(width, init.param_dtype)), init.norm_eps

    def _scale(self) -> Array:
        return 1 + self.gain[...].astype(jnp.float32)


class LayerNorm(RMSNorm):
    """Subtracts the mean first, and adds a bias last."""

    def __init__(self, width: int, init: Init) -> None:
        super().__init__(width, init)
        self.bias = nnx.Param(jnp.zeros(width, init.param_dtype))

    def __call__(self, x: Array, factor: Array | float = 1.0) -> Array:
        wide = x.astype(jnp.float32)
        normed = super().__call__(wide - wide.mean(-1, keepdims=True), factor)
        return (normed + self.bias[...]).astype(x.dtype)


NORMS = {"rms": RMSNorm, "zero_centered": ZeroCenteredRMSNorm, "layer": LayerNorm}
