"""The arithmetic that a model needs, whatever a kernel adds or recomputes."""

import numpy as np
from flax import nnx

from moe_jax.layers.attention.compressed import CompressedAttentionConfig
from moe_jax.layers.attention.mla import LatentAttentionConfig
from moe_jax.models.config import AnyAttention, LayerSpec, ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import named_leaves


def active_parameters(model: Decoder) -> int:
    """Those that one token is multiplied by. An MTP block uses the head a second time."""
    config, total = model.config, 0.0
    for leaf in named_leaves(nnx.state(model, nnx.Param), config):
        name = leaf.names[0]
        if name != "embedding" and name != "head" and (config.trains_mtp or "mtp." not in name):
            router = config.router if ".experts." in name else None
            share = router.top_k / router.total_experts if router else 1
            total += leaf.leaf.size * share
    return round(total) + (1 + config.trains_mtp) * config.vocab_size * config.d_model


def flops_per_token(model: Decoder, seq_len: int) -> float:
    """Forward and backward, for rows that are one document."""
    forward = forward_flops(model.config, seq_len)
    # Beside adapters the matrices are frozen, which spares one of their three products.
    products = 2 if nnx.state(model, nnx.LoRAParam) else 3
    attention = 3 * (forward["dense_attention"] + forward["sparse_attention"])
    # Scoring every entry has no backward pass.
    return float(2 * products * active_parameters(model) + attention + forward["indexer"])


def forward_flops(config: ModelConfig, seq_len: int) -> dict[str, float]:
    """Per token, in each of the operations that have kernels."""
    total = dict.fromkeys(("experts", "dense_attention", "sparse_attention", "indexer"), 0.0)
    for spec in trained_layers(config):
        for operation, flops in _attention(spec.attention, np.arange(1, seq_len + 1)).items():
            total[operation] += float(flops) * config.attentions_per_layer
        if spec.router and config.d_expert:
            total["experts"] += 6 * spec.router.top_k * config.d_model * config.d_expert
    return total


def trained_layers(config: ModelConfig) -> tuple[LayerSpec, ...]:
    return (*config.layer_specs(), *[config.mtp_spec()] * config.trains_mtp)


def _attention(config: AnyAttention, seen: np.ndarray) -> dict[str, float]:
    if isinstance(config, LatentAttentionConfig):
        width = config.head_dim + config.rope_dim + config.value_dim
        return {"dense_attention": 2 * config.num_heads * width * seen.mean()}
    keys = np.minimum(seen, config.window or len(seen))
    per_key = 4 * config.num_heads * config.head_dim
    if not isinstance(config, CompressedAttentionConfig):
        return {"dense_attention": per_key * keys.mean()}
    entries, selection = 0 * seen if config.kind == "window" else seen // config.ratio, 0.0
    if config.kind == "sparse":
        selection = 2 * config.indexer.num_heads * config.indexer.head_dim * entries.mean()
        entries = np.minimum(entries, config.indexer.top_k)
    return {"sparse_attention": per_key * (keys + entries).mean(), "indexer": selection}
