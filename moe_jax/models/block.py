"""One decoder layer: attention, then experts or an MLP."""

import dataclasses
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array

from moe_jax.layers.layer import Init, run_layer
from moe_jax.layers.mlp import MLP
from moe_jax.layers.moe import MoE
from moe_jax.layers.norms import NORMS
from moe_jax.layers.residual import HyperConnection, Residual
from moe_jax.models.config import LayerSpec, ModelConfig, NoAttention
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
    """The usual pre-norm layer. In a hybrid model, `attention` or `ffn` may be None."""

    def __init__(
        self, config: ModelConfig, spec: LayerSpec, init: Init, implementation: Any
    ) -> None:
        self.config, self.implementation = config, implementation
        self.create_weights(spec, init)

    def create_weights(self, spec: LayerSpec, init: Init) -> None:
        has_attention = spec.attention != NoAttention()
        if has_attention:
            self.attention_connection = self._connection(init)
            self.attention_norm = self._norm(init)
        if spec.has_ffn:
            self.ffn_connection, self.ffn_norm = self._connection(init), self._norm(init)
        self.attention: Any = self._attention(spec, init) if has_attention else None
        self.ffn: Any = self._ffn(spec, init) if spec.has_ffn else None

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, LayerStats, Any]:
        scale, router, indexer, experts, entries = self.config.residual_scale, *[None] * 4
        if self.attention is not None:
            with jax.named_scope("attention"):
                h, write = self.attention_connection(x, self.attention_norm)
                y, indexer, entries, cache = run_layer(self.attention, h, for_attention(ctx), cache)
                x = write(y.astype(h.dtype) * scale)
        if self.ffn is not None:
            with jax.named_scope("ffn"):
                h, write = self.ffn_connection(x, self.ffn_norm)
                y, router, experts, _ = run_layer(self.ffn, h, for_ffn(ctx))
                x = write(y.astype(h.dtype) * scale)
        return x, LayerStats(router, indexer, experts, entries), cache

    def init_cache(self, *sizes: Any) -> Any:
        return () if self.attention is None else self.attention.init_cache(*sizes)

    def __call__(
        self, x: Array, ctx: Context, cache: Any, layer: Array | int
    ) -> tuple[Array, LayerStats, Any]:
        """`ctx.replay` has this layer's `Selections`."""
        if ctx.keys is not None:
            ctx = ctx.replace(keys=jax.vmap(jax.random.fold_in, (0, None))(ctx.keys, layer))
        # Gathered here, under remat, the whole weights exist for one layer at a time.
        x, stats, cache = gather_weights(self, ctx.layout, x.dtype).forward(x, ctx, cache)

        if cache is not None:
            stats = stats._replace(router=None, indexer=None)
        elif (own := stats.router) and (usual := self.config.router) and own.config.reads_token_ids:
            # So that hash layers' stats stack with the others'.
            own = dataclasses.replace(own, config=usual, quantiles=no_quantiles(usual))
            stats = stats._replace(router=own)
        return x, stats, cache

    def _connection(self, init: Init) -> Any:
        hyper = self.config.hyper_connections
        return (
            HyperConnection(self.config.d_model, hyper, **init._asdict()) if hyper else Residual()
        )

    def _norm(self, init: Init) -> Any:
        return NORMS[self.config.norm](self.config.d_model, init)

    def _attention(self, spec: LayerSpec, init: Init) -> Any:
        return spec.attention.build(
            self.config.d_model, implementation=self.implementation, **init._asdict()
        )

    def _mlp(self, init: Init) -> MLP:
        config, activation = self.config, self.config.activation_function(routed=False)
        return MLP(config.d_model, config.d_dense or 0, activation, **self._ffn_options(init))

    def _ffn(self, spec: LayerSpec, init: Init) -> Any:
        config, router, options = self.config, spec.router, self._ffn_options(init)
        if router is None:
            return self._mlp(init)
        if router.reads_token_ids:
            options["hash_table"] = default_hash_table(config.vocab_size, router)
        moe = MoE(
            config.d_model,
            config.d_expert or 0,
            router,
            shared_experts=config.shared_experts,
            d_shared=config.d_shared,
            shared_gate=config.shared_gate,
            d_latent=config.d_latent,
            biases=config.moe_biases,
            activation=config.activation_function(routed=True),
            **options,
        )
        if moe.shared is not None:
            moe.shared.activation = config.activation_function(routed=False)
        return moe

    def _ffn_options(self, init: Init) -> dict[str, Any]:
        options = {name: value for name, value in init._asdict().items() if name != "norm_eps"}
        return options | {"gated": self.config.gated, "implementation": self.implementation}


def for_attention(ctx: Context) -> Context:
    return ctx.replace(replay=(ctx.replay or Selections()).entries)


def for_ffn(ctx: Context) -> Context:
    return ctx.replace(replay=(ctx.replay or Selections()).experts, fill_gaps=True)
