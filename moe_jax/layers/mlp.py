"""The dense feed-forward layer, which is also the shared expert."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.experts.mlp import Activation
from moe_jax.layers.basic import Linear


class MLP(nnx.Module):
    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: Activation,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.gate = Linear(d_model, d_hidden, param_dtype=param_dtype, rngs=rngs)
        self.up = Linear(d_model, d_hidden, param_dtype=param_dtype, rngs=rngs)
        self.down = Linear(d_hidden, d_model, param_dtype=param_dtype, rngs=rngs)
        self.activation = activation

    def __call__(self, x: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens d_model"]:
        hidden = self.activation(self.gate.in_float32(x), self.up.in_float32(x))
        return self.down(hidden.astype(x.dtype))
