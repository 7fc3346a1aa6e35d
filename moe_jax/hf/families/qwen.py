"""Qwen2 MoE (which Qwen1.5-MoE is too) and Qwen3 MoE."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
)
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig


def read_moe(settings: common.Settings) -> dict[str, Any]:
    normalize = settings.get("norm_topk_prob", False)
    return {
        "router": common.read_router(
            settings, "num_experts", "num_local_experts", normalize=normalize
        ),
        "d_expert": settings["moe_intermediate_size"],
        "dense_layers": tuple(
            layer
            for layer in range(settings["num_hidden_layers"])
            if layer in (settings.get("mlp_only_layers") or ())
            or (layer + 1) % settings.get("decoder_sparse_step", 1)
        ),
        "d_dense": settings.get("intermediate_size"),
    }


def _window(settings: common.Settings) -> int | None:
    return settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None


def _read_qwen3(settings: common.Settings) -> ModelConfig:
    moe, attention = (
        read_moe(settings),
        read_attention(settings, qk_norm=True, window=_window(settings)),
    )
    return common.read_decoder(settings, attention=attention, **moe)


def _write_qwen3(config: Any) -> dict[str, Any]:
    return (
        write_attention(config.attention)
        | {
            "use_sliding_window": bool(config.attention.window),
            "sliding_window": config.attention.window,
        }
        | write_moe(config)
    )


def write_moe(config: Any) -> dict[str, Any]:
    return {
        "num_experts": config.router.num_experts,
        "norm_topk_prob": config.router.normalize,
        "moe_intermediate_size": config.d_expert,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(config.dense_layers),
        "intermediate_size": config.d_dense or config.d_expert,
    }


def _read_qwen2(settings: common.Settings) -> ModelConfig:
    types = settings.get("layer_types") or [
        "full_attention"
        if layer % 2 or layer >= settings["max_window_layers"]
        else "sliding_attention"
        for layer in range(settings["num_hidden_layers"])
    ]
    window = _window(settings)
    return common.read_decoder(
        settings,
        attention=read_attention(
            settings, window=window, bias=settings["qkv_bias"], output_bias=False
        ),
        full_layers=common.read_full_layers(types, settings) if window else (),
        shared_experts=1,
        d_shared=settings["shared_expert_intermediate_size"],
        shared_gate=True,
        **read_moe(settings),
    )


def _write_qwen2(config: Any) -> dict[str, Any]:
    return _write_qwen3(config) | {
        "qkv_bias": config.attention.bias,
        "layer_types": common.write_layer_types(config),
        "shared_expert_intermediate_size": common.shared_width(config) or config.d_expert,
    }


QWEN2_TENSORS: common.Names = {
    **common.ATTENTION_TENSORS,
    **common.FFN_TENSORS,
    **common.mlp_tensors("ffn.shared", "mlp.shared_expert"),
    "ffn.shared_gate.kernel": Source("mlp.shared_expert_gate.weight"),
}
QWEN3_MOE = common.Family(
    architecture="Qwen3MoeForCausalLM",
    read=_read_qwen3,
    write=_write_qwen3,
    defaults={"num_key_value_heads": 4},
    block_tensors={**common.ATTENTION_TENSORS, **common.FFN_TENSORS},
)
QWEN2_MOE = common.Family(
    architecture="Qwen2MoeForCausalLM",
    read=_read_qwen2,
    write=_write_qwen2,
    defaults={"num_key_value_heads": 16, "qkv_bias": True, "max_window_layers": 28},
    block_tensors=QWEN2_TENSORS,
)
