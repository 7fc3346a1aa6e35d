"""Gemma 4's layer: a norm before and after each sublayer, and any experts beside a dense MLP."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from moe_jax.layers.layer import Init, run_layer
from moe_jax.models.block import Block, LayerStats, for_attention, for_ffn
from moe_jax.models.config import LayerSpec
from moe_jax.sharding import Context


class OutputScale(nnx.Variable):
    """The [1] factor on a layer's whole output. A checkpoint sets it, and it is not trained."""


class RouterScales(nnx.Module):
    """What Gemma adds to a router: a norm of its input, and a factor on each expert's weight."""

    def __init__(self, norm: Any, experts: int, init: Init) -> None:
        self.norm, self.expert_scale = norm, nnx.Param(jnp.ones(experts, init.param_dtype))


class SandwichBlock(Block):
    def create_weights(self, spec: LayerSpec, init: Init) -> None:
        self.attention, self.ffn = self._attention(spec, init), self._ffn(spec, init)
        self.attention_norm, self.attention_post_norm = self._norm(init), self._norm(init)
        self.ffn_norm, self.ffn_post_norm = self._norm(init), self._norm(init)
        self.output_scale = OutputScale(jnp.ones(1, init.param_dtype))
        self.mlp = self._mlp(init) if spec.router else None
        if spec.router:
            self.mlp_post_norm = self._norm(init)
            self.experts_norm, self.experts_post_norm = self._norm(init), self._norm(init)
            self.router = RouterScales(self._norm(init), spec.router.total_experts, init)

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, LayerStats, Any]:
        with jax.named_scope("attention"):
            h = self.attention_norm(x)
            y, indexer, entries, cache = run_layer(self.attention, h, for_attention(ctx), cache)
            x += self.attention_post_norm(y.astype(x.dtype))
        with jax.named_scope("ffn"):
            ctx, dense = for_ffn(ctx), self.ffn if self.mlp is None else self.mlp
            y, router, experts, _ = run_layer(dense, self.ffn_norm(x), ctx)
            if self.mlp is not None:
                routed, router, experts = self._experts(x, ctx)
                y = self.mlp_post_norm(y) + self.experts_post_norm(routed)
            x += self.ffn_post_norm(y.astype(x.dtype))
        x = (x * self.output_scale[...]).astype(x.dtype)
        return x, LayerStats(router, indexer, experts, entries), cache

    def _experts(self, x: Array, ctx: Context) -> tuple[Array, Any, Array]:
        h = self.router.norm(x.astype(jnp.float32)) * self.config.d_model**-0.5
        routing, stats, choices, _ = run_layer(self.ffn.router, h.astype(x.dtype), ctx)
        weights = (
            routing.weights * self.router.expert_scale[...].astype(jnp.float32)[routing.experts]
        )
        ctx = ctx.replace(routing=dataclasses.replace(routing, weights=weights))
        return run_layer(self.ffn, self.experts_norm(x), ctx)[0], stats, choices
