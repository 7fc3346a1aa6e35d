"""Mixture-of-Experts layers, DeepSeek-V4 sparse attention and their models, for JAX."""

from moe_jax.errors import InputError
from moe_jax.hf import load_pretrained
from moe_jax.kernels.experts import ExpertMatrices, SwiGLU, apply_experts
from moe_jax.layers.attention import Attention, AttentionConfig
from moe_jax.layers.compressed import (
    CompressedAttentionConfig,
    CompressedSparseAttention,
    Compressor,
    Indexer,
    IndexerConfig,
    IndexerStats,
)
from moe_jax.layers.moe import MoE
from moe_jax.layers.residual import HyperConfig, HyperConnection, HyperHead
from moe_jax.layers.rope import Rope, Yarn
from moe_jax.layers.router import ExpertBias, HashTable, Router
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation import Generation, generate
from moe_jax.models.loss import count_totals, lm_loss, token_logprobs
from moe_jax.models.stats import ModelStats, Totals
from moe_jax.routing import (
    Candidates,
    Capacity,
    Groups,
    RouterConfig,
    RouterStats,
    RouterTotals,
    Routing,
    next_expert_bias,
    orthogonal_loss,
    route,
    router_logits,
    update_expert_bias,
)
from moe_jax.routing.noise import row_keys
from moe_jax.sharding import Axes, make_mesh, simulate_devices, weight_shardings

__all__ = [
    "Attention",
    "AttentionConfig",
    "Axes",
    "Candidates",
    "Capacity",
    "CompressedAttentionConfig",
    "CompressedSparseAttention",
    "Compressor",
    "Decoder",
    "ExpertBias",
    "ExpertMatrices",
    "Generation",
    "Groups",
    "HashTable",
    "HyperConfig",
    "HyperConnection",
    "HyperHead",
    "Indexer",
    "IndexerConfig",
    "IndexerStats",
    "InputError",
    "MoE",
    "ModelConfig",
    "ModelStats",
    "Rope",
    "Router",
    "RouterConfig",
    "RouterStats",
    "RouterTotals",
    "Routing",
    "SwiGLU",
    "Totals",
    "Yarn",
    "apply_experts",
    "count_totals",
    "generate",
    "lm_loss",
    "load_pretrained",
    "make_mesh",
    "next_expert_bias",
    "orthogonal_loss",
    "route",
    "router_logits",
    "row_keys",
    "simulate_devices",
    "token_logprobs",
    "update_expert_bias",
    "weight_shardings",
]
