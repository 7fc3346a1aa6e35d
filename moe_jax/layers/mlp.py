"""The dense feed-forward layer, which is also the shared expert."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.grouped_matmul.mlp import Activation, gated
from moe_jax.layers.basic import Linear, model_cut
from moe_jax.sharding import Cut, Layout


class MLP(nnx.Module):
    def __init__(self, d_model: int, d_hidden: int, *, activation: Activation, **init: Any) -> None:
        cuts = (
            model_cut(d_model),
            Cut("tensor", d_hidden, "the width of a dense MLP or the shared experts"),
        )
        self.gate = Linear(d_model, d_hidden, cuts, **init)
        self.up = Linear(d_model, d_hidden, cuts, **init)
        self.down = Linear(d_hidden, d_model, cuts[::-1], **init)
        self.activation = gated(activation)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        layout: Layout = Layout(),  # noqa: B008 (frozen)
    ) -> Float[Array, "batch seq d_model"]:
        x = layout.gather_tokens(x)
        hidden = self.activation(self.gate.in_float32(x), self.up.in_float32(x))
        return self.down.reduce(hidden.astype(x.dtype), layout)
