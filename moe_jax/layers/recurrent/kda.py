"""Kimi Delta Attention (KDA; arXiv:2510.26692): the delta rule with a decay for each channel."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.errors import require_numbers
from moe_jax.layers.layer import Init, Layer
from moe_jax.layers.linear import Linear
from moe_jax.layers.recurrent.base import RecurrentConfig, RecurrentLayer
from moe_jax.layers.recurrent.parts import Decay, GatedNorm, unit_queries_and_keys
from moe_jax.sharding import Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class KDAConfig(RecurrentConfig):
    """The delta rule on a [key_dim, value_dim] state for each head, with a decay for each row."""

    kind: Literal["kda"] = "kda"
    decay_limit: float | None = None
    """With one, a token's log-decay is `-decay_limit * sigmoid(rate * logit)`, as in GLM."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay_limit is not None:
            require_numbers(self, "decay_limit")

    def build(self, d_model: int, **options: Any) -> Layer:
        return KDA(d_model, self, **options)


class KDA(RecurrentLayer):
    """Kimi Delta Attention over [..., seq, d_model], from a `KDAConfig`. Its stats are None."""

    def create_weights(self, init: Init) -> None:
        config, rank = self.config, self.config.value_dim
        self.create_streams(init)
        self.step_down, self.gate_down = (Linear(self.d_model, rank, init) for _ in range(2))
        self.step_up, self.gate_up = (
            Linear(rank, config.num_heads * width, init, (None, self.heads))
            for width in (config.key_dim, config.value_dim)
        )
        self.beta, self.decay = self.per_head(1, init), Decay(self.heads, config.key_dim, init)
        self.norm = GatedNorm(config.value_dim, init)

    def operands(self, x: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, ...]:
        logits, channels = self.step_up.in_float32(self.step_down(x)), (*values.shape[:3], -1)
        rate, limit = self.decay.rate[:, None], self.config.decay_limit
        if limit is None:
            log_decay = -rate * self.decay.step(logits).reshape(channels)
        else:
            logits = (logits + self.decay.step_bias[...]).reshape(channels)
            log_decay = -limit * jax.nn.sigmoid(rate * logits)
        beta = jax.nn.sigmoid(self.beta.in_float32(x))
        return *unit_queries_and_keys(queries, keys), values, log_decay, beta

    def gated(self, x: Array, outputs: Array, values: Array, layout: Layout) -> Array:
        gate = self.gate_up(self.gate_down(x)).astype(jnp.float32)
        return self.norm(outputs, jax.nn.sigmoid(gate))
