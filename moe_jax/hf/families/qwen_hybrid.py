"""Qwen3-Next and Qwen3.5, dense and MoE: Gated DeltaNet in three layers of four."""

import dataclasses
from functools import partial
from typing import Any

from moe_jax.hf.families import common, qwen
from moe_jax.hf.families.attention import read_attention, write_attention, write_rotary_share
from moe_jax.hf.families.recurrent import (
    decay_and_output_tensors,
    fused_convolutions,
    fused_linears,
    read_hybrid,
    write_hybrid,
)
from moe_jax.layers.recurrent import GatedDeltaNetConfig
from moe_jax.models.config import LayerSpec, ModelConfig

_RECURRENT_KEYS = {
    "num_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def _read(settings: common.Settings, **ffn: Any) -> ModelConfig:
    common.require_settings(settings, attn_output_gate=True)
    types = settings.get("layer_types") or [
        "linear_attention" if (i + 1) % settings["full_attention_interval"] else "full_attention"
        for i in range(settings["num_hidden_layers"])
    ]
    # Text has one position on all three axes of the multimodal RoPE, which makes it the usual one.
    attention = read_attention(settings, partial=True, qk_norm="zero_centered", output_gate=True)
    sizes = {ours: settings[theirs] for ours, theirs in _RECURRENT_KEYS.items()}
    recurrent = GatedDeltaNetConfig(num_key_heads=settings["linear_num_key_heads"], **sizes)
    hybrid = read_hybrid(types, settings, attention, recurrent)
    return common.read_decoder(settings, norm="zero_centered", **hybrid, **ffn)


def _read_next(settings: common.Settings) -> ModelConfig:
    shared = {"d_shared": settings["shared_expert_intermediate_size"], "shared_gate": True}
    return _read(settings, shared_experts=1, **shared, **qwen.read_moe(settings))


def _read_moe(settings: common.Settings) -> ModelConfig:
    common.require_settings(
        settings, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[]
    )
    return _read_next(settings)


def _write(config: Any) -> dict[str, Any]:
    attention, recurrent = config.attention, config.recurrent
    settings = write_attention(attention) | write_rotary_share(attention)
    settings["layer_types"] = write_hybrid(config)
    if recurrent:
        settings |= {theirs: getattr(recurrent, ours) for ours, theirs in _RECURRENT_KEYS.items()}
        settings["linear_num_key_heads"] = recurrent.key_heads
    if not config.router:
        return settings | {"intermediate_size": config.d_dense}
    shared_width = common.shared_width(config) or config.d_expert
    return settings | qwen.write_moe(config) | {"shared_expert_intermediate_size": shared_width}


def _tensors(spec: LayerSpec, by_key_head: bool = False) -> common.Names:
    """Qwen3-Next fuses more of the projections, and orders their outputs by key head."""
    config, tensors = spec.attention, dict(qwen.QWEN2_TENSORS)
    if not isinstance(config, GatedDeltaNetConfig):
        return {**tensors, **fused_linears("self_attn.q_proj", config.num_heads, query=1, gate=1)}
    streams = dict(zip(("query", "key", "value"), config.widths, strict=True))
    if by_key_head:
        fused = {"qkvz": streams | {"gate": streams["value"]}, "ba": {"beta": 1, "step": 1}}
    else:
        fused = {"qkv": streams, "z": {"gate": 1}, "b": {"beta": 1}, "a": {"step": 1}}
    for name, widths in fused.items():
        groups = config.key_heads if by_key_head else 1
        tensors |= fused_linears(f"linear_attn.in_proj_{name}", groups, **widths)
    convolutions = fused_convolutions("linear_attn.conv1d", **streams)
    return {**tensors, **convolutions, **decay_and_output_tensors("linear_attn")}


QWEN3_NEXT = common.Family(
    architecture="Qwen3NextForCausalLM",
    read=_read_next,
    write=_write,
    defaults=_DEFAULTS | {"norm_topk_prob": True},
    block_tensors=partial(_tensors, by_key_head=True),
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_NEXT, architecture="Qwen3_5MoeForCausalLM", read=_read_moe, block_tensors=_tensors
)
QWEN3_5 = common.Family(
    architecture="Qwen3_5ForCausalLM",
    read=lambda settings: _read(settings, d_dense=settings["intermediate_size"]),
    write=_write,
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
    has_experts=False,
    servers_tie_head=True,
    block_tensors=_tensors,
)
