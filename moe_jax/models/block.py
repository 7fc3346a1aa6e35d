"""One decoder layer: attention, then experts or an MLP."""

import dataclasses
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array

from moe_jax.kernels.grouped_matmul import SwiGLU
from moe_jax.layers.layer import Init, run_layer
from moe_jax.layers.linear import RMSNorm
from moe_jax.layers.mlp import MLP
from moe_jax.layers.moe import MoE
from moe_jax.layers.residual import HyperConnection, Residual
from moe_jax.models.config import LayerSpec, ModelConfig
from moe_jax.models.replay import Selections
from moe_jax.routing import RouterStats, default_hash_table, no_quantiles
from moe_jax.sharding import Context, gather_weights


class LayerStats(NamedTuple):
    router: RouterStats | None
    indexer: Any
    """The attention's stats."""
    experts: Array | None = None
    entries: Array | None = None

    @property
    def selections(self) -> Selections:
        return Selections(self.experts, self.entries)


class Block(nnx.Module):
    def __init__(
        self, config: ModelConfig, spec: LayerSpec, init: Init, implementation: Any
    ) -> None:
        self.config, d_model, hyper = config, config.d_model, config.hyper_connections
        options = init._asdict()
        self.attention_connection, self.ffn_connection = (
            HyperConnection(d_model, hyper, **options) if hyper else Residual() for _ in range(2)
        )
        self.attention_norm, self.ffn_norm = RMSNorm(d_model, init), RMSNorm(d_model, init)
        options["implementation"] = implementation
        self.attention = spec.attention.build(d_model, **options)

        del options["norm_eps"]
        options["activation"] = SwiGLU(
            config.swiglu_limit, config.swiglu_alpha, config.swiglu_offset
        )
        self.ffn: Any
        if (router := spec.router) is None:
            self.ffn = MLP(d_model, config.d_dense or 0, **options)
            return
        self.ffn = MoE(
            d_model,
            config.d_expert or 0,
            router,
            shared_experts=config.shared_experts,
            d_shared=config.d_shared,
            shared_gate=config.shared_gate,
            biases=config.moe_biases,
            hash_table=default_hash_table(config.vocab_size, router)
            if router.reads_token_ids
            else None,
            **options,
        )

    def __call__(
        self, x: Array, ctx: Context, cache: Any, layer: Array | int
    ) -> tuple[Array, LayerStats, Any]:
        """`ctx.replay` has this layer's `Selections`."""
        # Gathered here, under remat, the whole weights exist for one layer at a time.
        block, scale = gather_weights(self, ctx.layout, x.dtype), self.config.residual_scale
        replay = ctx.replay or Selections()
        if ctx.keys is not None:
            ctx = ctx.replace(keys=jax.vmap(jax.random.fold_in, (0, None))(ctx.keys, layer))

        with jax.named_scope("attention"):
            h, write = block.attention_connection(x, block.attention_norm)
            own = ctx.replace(replay=replay.entries)
            y, indexer, entries, cache = run_layer(block.attention, h, own, cache)
            x = write(y.astype(h.dtype) * scale)
        with jax.named_scope("ffn"):
            h, write = block.ffn_connection(x, block.ffn_norm)
            own = ctx.replace(replay=replay.experts, fill_gaps=True)
            y, router, experts, _ = run_layer(block.ffn, h, own)
            x = write(y.astype(h.dtype) * scale)

        if cache is not None:
            router = indexer = None
        elif router and (usual := self.config.router) and router.config.reads_token_ids:
            # So that hash layers' stats stack with the others'.
            router = dataclasses.replace(router, config=usual, quantiles=no_quantiles(usual))
        return x, LayerStats(router, indexer, experts, entries), cache
