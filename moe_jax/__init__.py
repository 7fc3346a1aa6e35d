"""Mixture-of-Experts layers, DeepSeek-V4 sparse attention and their models, for JAX."""

from moe_jax.errors import InputError
from moe_jax.hf import load_pretrained, save_pretrained
from moe_jax.kernels.experts import ExpertExtras, ExpertMatrices, SwiGLU, apply_experts
from moe_jax.layers.attention import Attention, AttentionConfig
from moe_jax.layers.compressed import (
    CompressedAttentionConfig,
    CompressedSparseAttention,
    Compressor,
    Indexer,
    IndexerConfig,
    IndexerStats,
)
from moe_jax.layers.latent import LatentAttention, LatentAttentionConfig
from moe_jax.layers.lora import LoRAConfig, add_lora
from moe_jax.layers.moe import MoE
from moe_jax.layers.residual import HyperConfig, HyperConnection, HyperHead
from moe_jax.layers.rope import Llama3Scaling, Rope, Yarn
from moe_jax.layers.router import ExpertBias, HashTable, Router
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation import Generation, generate
from moe_jax.models.loss import count_totals, lm_loss, token_logprobs
from moe_jax.models.stats import ModelStats, Totals
from moe_jax.models.upcycle import upcycle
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
    "ExpertExtras",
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
    "LatentAttention",
    "LatentAttentionConfig",
    "Llama3Scaling",
    "LoRAConfig",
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
    "add_lora",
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
    "save_pretrained",
    "simulate_devices",
    "token_logprobs",
    "upcycle",
    "update_expert_bias",
    "weight_shardings",
]
