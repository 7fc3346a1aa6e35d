"""Baidu's ERNIE 4.5: a softmax router with a bias, and RoPE on adjacent pairs."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, write_attention
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, use_bias=False, attention_bias=False, moe_norm_min=1e-12)
    top_k = settings.get("num_experts_per_tok") or settings["moe_k"]
    layers, end = settings["num_hidden_layers"], settings["moe_layer_end_index"]
    routed = range(settings["moe_layer_start_index"], layers if end == -1 else end + 1)
    return common.read_decoder(
        settings,
        attention=read_attention(settings, rope_pairs="adjacent"),
        router=common.read_router(
            {**settings, "num_experts_per_tok": top_k},
            *("moe_num_experts", "num_experts"),
            bias_update="sign",
        ),
        d_expert=settings["moe_intermediate_size"],
        shared_experts=settings["moe_num_shared_experts"],
        dense_layers=tuple(
            layer
            for layer in range(layers)
            if layer not in routed or (layer + 1) % settings["moe_layer_interval"]
        ),
        d_dense=settings.get("intermediate_size"),
    )


def _write(config: Any) -> dict[str, Any]:
    routed = [layer for layer, spec in enumerate(config.layer_specs()) if spec.router] or [0]
    return write_attention(config.attention) | {
        "moe_num_experts": config.router.num_experts,
        "moe_k": config.router.top_k,
        "moe_intermediate_size": config.d_expert,
        "moe_num_shared_experts": common.shared_width(config) // config.d_expert,
        "moe_layer_start_index": routed[0],
        "moe_layer_end_index": routed[-1],
        "moe_layer_interval": routed[1] - routed[0] if routed[1:] else 1,
        "intermediate_size": config.d_dense or config.d_expert,
    }


ERNIE4_5_MOE = common.Family(
    architecture="Ernie4_5_MoeForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": True,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    block_tensors={
        **common.ATTENTION_TENSORS,
        **common.FFN_TENSORS,
        "ffn.router.bias": [
            Source(f"{module}.moe_statics.e_score_correction_bias", "same", unit_axes=(0,))
            for module in ("mlp", "mlp.gate")
        ],
    },
)
