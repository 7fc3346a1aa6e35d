"""One decoder layer: attention, then experts or an MLP."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from moe_jax.kernels.common import Implementation
from moe_jax.kernels.grouped_matmul import SwiGLU
from moe_jax.layers.attention import Attention, AttentionConfig
from moe_jax.layers.basic import RMSNorm
from moe_jax.layers.compressed import CompressedSparseAttention, IndexerStats
from moe_jax.layers.latent import LatentAttention, LatentAttentionConfig
from moe_jax.layers.mlp import MLP
from moe_jax.layers.moe import MoE
from moe_jax.layers.residual import HyperConnection, Residual
from moe_jax.models.config import LayerSpec, ModelConfig
from moe_jax.models.selections import Selections
from moe_jax.routing import RouterStats, default_hash_table, no_quantiles
from moe_jax.sharding import Axes, Shard, gather_weights


class Tokens(NamedTuple):
    """What every layer may read beside the residual, on one device."""

    rows: Int[Array, "batch seq"]
    """The ids of the device's rows, whole."""
    shard: Shard
    row_keys: Array | None
    replay: Selections = Selections()
    """For all layers, and the device's own tokens."""

    @property
    def ids(self) -> Int[Array, "batch own"]:
        return self.shard.layout.pieces.take(self.rows)


class LayerStats(NamedTuple):
    router: RouterStats | None
    indexer: IndexerStats | None
    experts: Array | None = None
    entries: Array | None = None

    @property
    def selections(self) -> Selections:
        return Selections(self.experts, self.entries)


class Block(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        spec: LayerSpec,
        *,
        param_dtype: DTypeLike,
        axes: Axes | None,
        implementation: Implementation | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        d_model, eps = config.d_model, config.norm_eps
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}

        def connection() -> Residual | HyperConnection:
            if config.hyper_connections is None:
                return Residual()
            return HyperConnection(
                d_model, config.hyper_connections, norm_eps=eps, axes=axes, rngs=rngs
            )

        self.attention_connection, self.ffn_connection = connection(), connection()
        self.attention_norm = RMSNorm(d_model, eps=eps, param_dtype=param_dtype)
        self.ffn_norm = RMSNorm(d_model, eps=eps, param_dtype=param_dtype)

        self.attention = _attention(config, spec, implementation=implementation, **init)

        activation = SwiGLU(config.swiglu_limit, config.swiglu_alpha, config.swiglu_offset)
        self.ffn: MLP | MoE
        if spec.router is None:
            self.ffn = MLP(d_model, config.d_dense or 0, activation=activation, **init)
        else:
            hashed = spec.router.select == "hash"
            self.ffn = MoE(
                d_model,
                config.d_expert or 0,
                spec.router,
                shared_experts=config.shared_experts,
                d_shared=config.d_shared,
                shared_gate=config.shared_gate,
                biases=config.moe_biases,
                activation=activation,
                hash_table=default_hash_table(config.vocab_size, spec.router) if hashed else None,
                implementation=implementation,
                **init,
            )

    def __call__(
        self, x: Array, tokens: Tokens, layer: Array | int, replay: Selections
    ) -> tuple[Array, LayerStats]:
        # Gathered here, under remat, the whole weights exist for one layer at a time.
        block = gather_weights(self, tokens.shard.layout, x.dtype)
        attend, keys = block.attention.on_shard, tokens.row_keys
        if block.attention.config.kind == "sparse":
            attend = partial(attend, replay=replay.entries)
        if keys is not None:
            keys = jax.vmap(jax.random.fold_in, (0, None))(keys, layer)
        x, indexer, entries = block._attention_sublayer(x, attend, tokens.shard)
        x, router, experts = block._ffn_sublayer(x, tokens, key=keys, replay=replay.experts)
        return x, LayerStats(router, indexer, experts, entries)

    def decode(self, x: Array, tokens: Tokens, cache: Any) -> tuple[Array, Any, LayerStats]:
        block = gather_weights(self, tokens.shard.layout, x.dtype)
        attend = partial(block.attention.decode_on_shard, cache=cache)
        x, cache, entries = block._attention_sublayer(x, attend, tokens.shard)
        x, _, experts = block._ffn_sublayer(x, tokens, train=False)
        return x, cache, LayerStats(None, None, experts, entries)

    def _attention_sublayer(self, x: Array, attend: Any, shard: Shard) -> tuple[Array, Any, Any]:
        with jax.named_scope("attention"):
            h, write = self.attention_connection(x, self.attention_norm)
            y, extra, entries = attend(h, shard)
            return write(y * self.config.residual_scale), extra, entries

    def _ffn_sublayer(self, x: Array, tokens: Tokens, **options: Any) -> tuple[Array, Any, Any]:
        with jax.named_scope("ffn"):
            (h, write), stats, experts = self.ffn_connection(x, self.ffn_norm), None, None
            if isinstance(self.ffn, MLP):
                y = self.ffn(h, tokens.shard.layout)
            else:
                y, stats, experts = self.ffn.on_shard(
                    h, tokens.shard, token_ids=tokens.ids, fill_gaps=True, **options
                )
                if (router := self.config.router) and stats.config != router:  # Hash layers stack.
                    stats = dataclasses.replace(
                        stats, config=router, quantiles=no_quantiles(router)
                    )
            return write(y * self.config.residual_scale), stats, experts


def _attention(config: ModelConfig, spec: LayerSpec, **options: Any) -> Any:
    if isinstance(spec.attention, LatentAttentionConfig):
        return LatentAttention(config.d_model, spec.attention, **options)
    kind: Any = (
        Attention if isinstance(spec.attention, AttentionConfig) else CompressedSparseAttention
    )
    return kind(config.d_model, spec.attention, norm_eps=config.norm_eps, **options)
