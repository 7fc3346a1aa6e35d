"""A low-rank update to a frozen matrix (LoRA; Hu et al. 2021, arXiv:2106.09685)."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.products import project
from moe_jax.sharding import Axes, new_weight


class Adapter(nnx.Module):
    """`scale * left @ right`, in float32 and zero at first. It stacks and shards as its matrix."""

    def __init__(
        self, matrix: nnx.Param, rank: int, scale: float, *, axes: Axes | None, rngs: nnx.Rngs
    ) -> None:
        (*stacked, d_in, d_out), (*outer, inputs, outputs) = matrix.shape, matrix.cuts
        init: dict[str, Any] = {"param_dtype": jnp.float32, "axes": axes, "kind": nnx.LoRAParam}
        self.left = new_weight(
            rngs.params(), (*stacked, d_in, rank), d_in**-0.5, (*outer, inputs, None), **init
        )
        self.right = new_weight(None, (*stacked, rank, d_out), 0, (*outer, None, outputs), **init)
        self.scale = scale

    @property
    def factors(self) -> tuple[Array, Array]:
        return self.left[...], self.scale * self.right[...]

    def __call__(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        left, right = self.factors
        return project(project(x, left).astype(x.dtype), right)

    def merged(self, matrix: Array) -> Array:
        """In float32, since a narrower matrix would round a small update away."""
        return matrix + jnp.matmul(*self.factors, precision=lax.Precision.HIGHEST)
