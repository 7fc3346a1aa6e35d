"""Gemma 4's text models: 26B-A4B, whose experts stand beside a dense MLP, and the dense 31B."""

import dataclasses
from typing import Any

from moe_jax.errors import require
from moe_jax.hf.families import common
from moe_jax.hf.families.layer_types import (
    FULL,
    SLIDING,
    attention_by_type,
    read_attention_of_type,
    write_rope_of_type,
)
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.models.config import ModelConfig
from moe_jax.routing import RouterConfig

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_KEYS = ("head_dim", "num_key_value_heads")


def _read_heads(settings: common.Settings, kind: str, types: list[str]) -> common.Settings:
    """Google gives the full layers' heads as `global` keys, and transformers layer by layer."""
    if "per_layer_config" not in settings:
        shared = settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads")
        heads = settings["global_head_dim"], shared or settings["num_key_value_heads"]
        return dict(zip(_HEAD_KEYS, heads, strict=True)) if kind == FULL else {}
    by_layer = {int(layer): own for layer, own in (settings["per_layer_config"] or {}).items()}
    usual = {key: settings[key] for key in _HEAD_KEYS}
    found = [usual | by_layer.get(layer, {}) for layer, own in enumerate(types) if own == kind]
    require(
        all(own == found[0] and own.keys() == usual.keys() for own in found),
        f"per_layer_config may give only {' and '.join(_HEAD_KEYS)}, alike in all {kind} layers",
    )
    return found[0] if found else {}


def _read_attention(settings: common.Settings, kind: str, types: list[str]) -> AttentionConfig:
    rope: Any = (settings.get("rope_parameters") or _ROPES).get(kind, _ROPES[kind])
    share = 1.0
    if rope["rope_type"] == "proportional":
        share = rope.get("partial_rotary_factor", 1.0)
        rope = {"factor": 1.0, **rope, "rope_type": "linear", "partial_rotary_factor": None}
    attention: Any = read_attention_of_type(
        {**settings, **_read_heads(settings, kind, types)},
        kind,
        rope,
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        keys_as_values=kind == FULL and bool(settings.get("attention_k_eq_v")),
    )
    return dataclasses.replace(attention, rope=dataclasses.replace(attention.rope, share=share))


def _read(settings: common.Settings) -> ModelConfig:
    # E2B and E4B have an embedding for each layer, and layers that share their keys.
    common.require_settings(settings, hidden_size_per_layer_input=0, num_kv_shared_layers=0)
    common.require_settings(settings, hidden_activation="gelu_pytorch_tanh")
    common.require_settings(settings, use_bidirectional_attention="vision")  # Text stays causal.
    layers = range(settings["num_hidden_layers"])
    types = settings.get("layer_types") or [SLIDING if (i + 1) % 6 else FULL for i in layers]
    types = [*types[:-1], FULL]  # Whatever it says, as in transformers.
    experts = {}
    if settings.get("enable_moe_block"):
        router = RouterConfig(settings["num_experts"], settings["top_k_experts"])
        experts = {"router": router, "d_expert": settings["moe_intermediate_size"]}
    return common.read_decoder(
        {**settings, "per_layer_config": None, "hidden_act": None},
        block="sandwich",
        full_layers=common.read_full_layers(types, settings),
        attention=_read_attention(settings, SLIDING, types),
        full_attention=_read_attention(settings, FULL, types),
        d_dense=settings["intermediate_size"],
        activation="gelu_tanh",
        embedding_scale=settings["hidden_size"] ** 0.5,
        logit_softcap=settings.get("final_logit_softcapping"),
        **experts,
    )


def _write_rope(attention: AttentionConfig) -> dict[str, Any]:
    rope = write_rope_of_type(attention.rope)
    if attention.rope and attention.rope.share != 1:
        rope |= {"rope_type": "proportional", "partial_rotary_factor": attention.rope.share}
    return rope


def _write(config: Any) -> dict[str, Any]:
    by_type, types = attention_by_type(config), common.write_layer_types(config)
    sliding, full, router = by_type[SLIDING], by_type[FULL], config.router
    heads = {"head_dim": full.head_dim, "num_key_value_heads": full.num_kv_heads}
    return {
        "num_key_value_heads": sliding.num_kv_heads,
        "head_dim": sliding.head_dim,
        "num_global_key_value_heads": full.num_kv_heads,
        "global_head_dim": full.head_dim,
        "per_layer_config": {str(i): heads for i, kind in enumerate(types) if kind == FULL},
        "attention_k_eq_v": full.keys_as_values,
        "attention_bias": sliding.bias,
        "sliding_window": sliding.window or 512,
        "layer_types": types,
        "rope_parameters": {kind: _write_rope(own) for kind, own in by_type.items()},
        "intermediate_size": config.d_dense or config.d_expert,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": config.logit_softcap and float(config.logit_softcap),
        "enable_moe_block": bool(router),
        "num_experts": router and router.num_experts,
        "top_k_experts": router and router.top_k,
        "moe_intermediate_size": config.d_expert,
    }


_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
}

GEMMA4_TEXT = common.Family(
    architecture="Gemma4ForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
    },
    has_experts=None,
    servers_tie_head=True,
    block_tensors={
        **common.ATTENTION_TENSORS,
        **{f"{ours}.gain": as_is(f"{theirs}.weight") for ours, theirs in _NORMS.items()},
        **common.mlp_tensors("ffn", "mlp"),
        **common.mlp_tensors("mlp", "mlp"),
        **{
            f"ffn.experts.{name}": dataclasses.replace(fused, name=fused.name.removeprefix("mlp."))
            for name, fused in common.FUSED_EXPERTS.items()
        },
        "ffn.router.kernel": Source("router.proj.weight"),
        "router.norm.gain": as_is("router.scale"),
        "router.expert_scale": as_is("router.per_expert_scale"),
        "output_scale": as_is("layer_scalar"),
    },
)
