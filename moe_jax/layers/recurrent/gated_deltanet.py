"""Gated DeltaNet (Yang et al. 2024, arXiv:2412.06464), as Qwen3-Next and Qwen3.5 have it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.layers.layer import Init, Layer
from moe_jax.layers.recurrent.base import RecurrentConfig, RecurrentLayer
from moe_jax.layers.recurrent.parts import Decay, GatedNorm, unit_queries_and_keys
from moe_jax.sharding import Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig(RecurrentConfig):
    """The delta rule on a [key_dim, value_dim] state for each head, with one decay for each."""

    kind: Literal["gated_deltanet"] = "gated_deltanet"

    def build(self, d_model: int, **options: Any) -> Layer:
        return GatedDeltaNet(d_model, self, **options)


class GatedDeltaNet(RecurrentLayer):
    """Gated DeltaNet over [..., seq, d_model], from a `GatedDeltaNetConfig`. Its stats are None."""

    def create_weights(self, init: Init) -> None:
        self.create_streams(init)
        self.step, self.beta = self.per_head(1, init), self.per_head(1, init)
        self.decay = Decay(self.heads, 1, init)
        self.gate = self.per_head(self.config.value_dim, init)
        self.norm = GatedNorm(self.config.value_dim, init)

    def operands(self, x: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, ...]:
        log_decay = -self.decay.rate * self.decay.step(self.step.in_float32(x))
        beta = jax.nn.sigmoid(self.beta.in_float32(x))
        return *unit_queries_and_keys(queries, keys), values, log_decay, beta

    def gated(self, x: Array, outputs: Array, values: Array, layout: Layout) -> Array:
        return self.norm(outputs, jax.nn.silu(self.gate(x).astype(jnp.float32)))
