"""Xiaomi's MiMo-V2-Flash: sliding-window layers with sinks and twice the full layers' key heads."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import write_rotary_share
from moe_jax.hf.families.layer_types import (
    FULL,
    SLIDING,
    attention_by_type,
    read_attention_of_type,
    write_rope_of_type,
)
from moe_jax.hf.sources import as_is
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.models.config import ModelConfig

_THETAS = {SLIDING: 1e4, FULL: 5e6}
_ROTARY_SHARE = 0.334


def _read_attention(settings: common.Settings, kind: str) -> AttentionConfig:
    rope = (settings.get("rope_parameters") or {}).get(kind)
    rope = rope or {"rope_type": "default", "rope_theta": _THETAS[kind]}
    if rope["rope_type"] == "default":
        rope = {"partial_rotary_factor": _ROTARY_SHARE, **rope}
    key_heads = settings["num_key_value_heads"] * (2 if kind == SLIDING else 1)
    return read_attention_of_type(
        {**settings, "num_key_value_heads": key_heads},
        kind,
        rope,
        partial=True,
        value_dim=settings["v_head_dim"],
        value_scale=settings["attention_value_scale"] or 1.0,
        output_bias=False,
        sink=kind == SLIDING,
    )


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, n_shared_experts=0, scoring_func="sigmoid")
    layers = range(settings["num_hidden_layers"])
    types = settings.get("layer_types") or [SLIDING if i and (i + 1) % 6 else FULL for i in layers]
    usual = {**settings, "n_shared_experts": 0, "moe_layer_freq": None}
    usual["routed_scaling_factor"] = settings.get("routed_scaling_factor") or 1.0
    if (before := settings.get("sliding_window_size")) is not None:
        usual["sliding_window"] = before + 1
    config = common.read_decoder(
        usual,
        attention=_read_attention(usual, SLIDING),
        full_attention=_read_attention(usual, FULL),
        full_layers=common.read_full_layers(types, settings),
        **common.read_sigmoid_moe(usual) | common.read_dense_layers(settings, first=1),
    )
    # transformers does not read these, so where they say otherwise it runs another model.
    common.require_settings(settings, **_xiaomis_keys(config))
    return config


def _xiaomis_keys(config: ModelConfig) -> dict[str, Any]:
    by_type, specs = attention_by_type(config), config.layer_specs()
    sliding, thetas = by_type[SLIDING], {k: write_rope_of_type(x.rope) for k, x in by_type.items()}
    return {
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in common.write_layer_types(config)],
        "moe_layer_freq": [int(bool(spec.router)) for spec in specs],
        "swa_num_attention_heads": sliding.num_heads,
        "swa_num_key_value_heads": sliding.num_kv_heads,
        "swa_head_dim": sliding.head_dim,
        "swa_v_head_dim": sliding.value_width,
        "swa_rope_theta": thetas[SLIDING]["rope_theta"],
        "rope_theta": thetas[FULL]["rope_theta"],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "layernorm_epsilon": config.norm_eps,
    }


def _write(config: Any) -> dict[str, Any]:
    by_type, moe = attention_by_type(config), common.write_deepseek_moe(config)
    del moe["n_shared_experts"], moe["first_k_dense_replace"]
    full, window = by_type[FULL], by_type[SLIDING].window or 129
    return {
        **moe,
        **common.write_dense_layers(config),
        **_xiaomis_keys(config),
        "num_key_value_heads": full.num_kv_heads,
        "head_dim": full.head_dim,
        "v_head_dim": full.value_width,
        "attention_value_scale": float(full.value_scale),
        "attention_bias": full.bias,
        "sliding_window": window,
        "sliding_window_size": window - 1,
        "layer_types": common.write_layer_types(config),
        "rope_parameters": {
            kind: write_rope_of_type(own.rope) | write_rotary_share(own)
            for kind, own in by_type.items()
        },
    }


MIMO_V2_FLASH = common.Family(
    architecture="MiMoV2FlashForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 129,
        "attention_value_scale": 0.707,
        "rms_norm_eps": 1e-5,
        "norm_topk_prob": True,
    },
    block_tensors={
        **common.ATTENTION_TENSORS,
        **common.FFN_TENSORS,
        "attention.sink": [as_is("self_attn.attention_sink_bias"), as_is("self_attn.sinks")],
    },
)
