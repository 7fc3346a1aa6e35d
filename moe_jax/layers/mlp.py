"""The dense feed-forward layer, which is also the shared expert."""

from typing import Any

from jaxtyping import Array

from moe_jax.errors import require
from moe_jax.kernels.grouped_matmul.mlp import Activation, hidden_values, is_elementwise
from moe_jax.layers.layer import Init, Layer, model_split
from moe_jax.layers.linear import Linear
from moe_jax.sharding import Context, Split


class MLP(Layer):
    lora_target, is_tokenwise = "experts", True

    def __init__(
        self, d_model: int, width: int, activation: Activation, gated: bool = True, **options: Any
    ) -> None:
        self.width, self.activation, self.gated = width, activation, gated
        super().__init__(d_model, **options)

    def create_weights(self, init: Init) -> None:
        d_model, width = self.d_model, self.width
        name = "the width of a dense MLP or the shared experts"
        splits = model_split(d_model), Split("tensor", width, name)
        self.gate = Linear(d_model, width, init, splits) if self.gated else None
        self.up = Linear(d_model, width, init, splits)
        self.down = Linear(width, d_model, init, splits[::-1])

    def forward(self, x: Array, ctx: Context, cache: None) -> tuple[Array, None, None]:
        require_splittable(self.activation, self.gated, ctx.layout.tensor)
        x = ctx.layout.gather_tokens(x)
        gate = None if self.gate is None else self.gate.in_float32(x)
        hidden = hidden_values(self.activation, gate, self.up.in_float32(x))
        return self.down.reduce(hidden.astype(x.dtype), ctx.layout), None, None


def require_splittable(activation: Activation, gated: bool, tensor_axes: tuple[str, ...]) -> None:
    require(
        not tensor_axes or is_elementwise(activation, gated),
        "tensor parallelism splits an expert's width, so the activation must be elementwise",
    )
