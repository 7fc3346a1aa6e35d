"""Mamba-2 (Dao and Gu 2024, arXiv:2405.21060), whose C, B and x are queries, keys and values."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import require, require_numbers
from moe_jax.kernels.recurrence.decay import scaled
from moe_jax.layers.layer import Init, Layer
from moe_jax.layers.recurrent.base import RecurrentConfig, RecurrentLayer
from moe_jax.layers.recurrent.parts import Decay, drawn, ones
from moe_jax.sharding import Layout, ShardedModule, Split


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config(RecurrentConfig):
    """Mamba's groups are `num_key_heads`, its d_state `key_dim`, and its head `value_dim`."""

    has_delta_rule: ClassVar[bool] = False

    kind: Literal["mamba2"] = "mamba2"
    num_key_heads: int | None = 1
    value_dim: int = 64
    bias: bool = False
    """Of the projections."""
    conv_bias: bool = True
    min_step: float = 0.0
    max_step: float | None = None
    """These two clip the time step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_numbers(self, "min_step", zero=True)
        if self.max_step is not None:
            require_numbers(self, "max_step")
            require(self.min_step <= self.max_step, "min_step must be at most max_step")

    def build(self, d_model: int, **options: Any) -> Layer:
        return Mamba2(d_model, self, **options)


class Mamba2(RecurrentLayer):
    """A Mamba-2 mixer over [..., seq, d_model], from a `Mamba2Config`. Its stats are None."""

    def create_weights(self, init: Init) -> None:
        config = self.config
        self.create_streams(init, config.bias, config.conv_bias)
        self.step, self.decay = self.per_head(1, init, config.bias), Decay(self.heads, 1, init)
        self.skip = drawn(ones, (config.num_heads,), (self.heads,), init.in_float32)
        self.gate = self.per_head(config.value_dim, init, config.bias)
        self.norm = GroupNorm(self.heads, config.value_dim, config.key_heads, init)

    def operands(self, x: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, ...]:
        config = self.config
        step = self.decay.step(self.step.in_float32(x)).clip(config.min_step, config.max_step)
        return (
            queries,
            keys,
            scaled(values, step[..., None]).astype(x.dtype),
            -self.decay.rate * step,
        )

    def gated(self, x: Array, outputs: Array, values: Array, layout: Layout) -> Array:
        gate = jax.nn.silu(self.gate(x).astype(jnp.float32)).reshape(values.shape)
        return self.norm((outputs + scaled(values, self.skip[...][:, None])) * gate, layout)


class GroupNorm(ShardedModule):
    """An RMS norm of each group of consecutive heads, which may lie on several devices."""

    def __init__(self, heads: Split, head_dim: int, groups: int, init: Init) -> None:
        self.gain = drawn(ones, (heads.units * head_dim,), (heads,), init)
        self.groups, self.eps = groups, init.norm_eps

    def __call__(self, x: Float[Array, "batch seq own_heads d"], layout: Layout) -> Array:
        squares = jnp.mean(x * x, axis=-1)
        if layout.tensor:
            squares = lax.all_gather(squares, layout.tensor, axis=2, tiled=True)
        by_group = squares.reshape(*x.shape[:2], self.groups, -1)
        scale = lax.rsqrt(by_group.mean(-1) + self.eps).repeat(by_group.shape[3], axis=2)
        own = lax.dynamic_slice_in_dim(scale, layout.tensor_index * x.shape[2], x.shape[2], axis=2)
        return scaled(scaled(x, own[..., None]), self.gain[...].reshape(x.shape[2:]))
