"""IBM Granite 4.0, dense and MoE: Mamba-2 in most layers, and attention, mostly without RoPE."""

import dataclasses
from typing import Any

from moe_jax.errors import require
from moe_jax.hf.families import common, granitemoe
from moe_jax.hf.families.recurrent import (
    mamba2_tensors,
    read_hybrid,
    read_step_limits,
    write_hybrid,
    write_step_limits,
)
from moe_jax.layers.recurrent import Mamba2Config
from moe_jax.models.config import LayerSpec, ModelConfig

_MAMBA_KEYS = {
    "num_heads": "mamba_n_heads",
    "key_dim": "mamba_d_state",
    "conv_width": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "bias": "mamba_proj_bias",
}


def _read_mamba(settings: common.Settings) -> Mamba2Config:
    width, heads = settings["mamba_expand"] * settings["hidden_size"], settings["mamba_n_heads"]
    require(
        width % heads == 0 and settings["mamba_d_head"] in ("auto", width // heads),
        "mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size",
    )
    return Mamba2Config(
        num_key_heads=settings["mamba_n_groups"],
        value_dim=width // heads,
        **{ours: settings[theirs] for ours, theirs in _MAMBA_KEYS.items()},
        **read_step_limits(settings.get("time_step_limit")),
    )


def _read(settings: common.Settings) -> ModelConfig:
    if settings["num_local_experts"]:
        config = granitemoe.GRANITE_MOE_SHARED.read(settings)
    else:  # The shared expert is all that is left.
        config = granitemoe.read_granite(settings, d_dense=settings["shared_intermediate_size"])
    attention: Any = config.attention
    if settings.get("position_embedding_type") != "rope":
        attention = dataclasses.replace(attention, rope=None)
    types = settings.get("layer_types") or settings.get("layers_block_type")
    types = types or ["mamba"] * config.num_layers
    hybrid = read_hybrid(types, settings, attention, _read_mamba(settings))
    return dataclasses.replace(config, **hybrid)


def _write(config: Any) -> dict[str, Any]:
    mamba = config.recurrent
    if not isinstance(mamba, Mamba2Config):  # transformers checks these sizes even if unused.
        mamba = Mamba2Config(num_heads=1, value_dim=config.d_model)
    return {
        **granitemoe.write_granite(config),
        **{theirs: getattr(mamba, ours) for ours, theirs in _MAMBA_KEYS.items()},
        **write_step_limits(mamba),
        "mamba_n_groups": mamba.key_heads,
        "mamba_d_head": mamba.value_dim,
        "mamba_expand": mamba.widths[2] // config.d_model,
        "layer_types": write_hybrid(config, "attention", "mamba"),
        "position_embedding_type": "rope" if config.attention.rope else "nope",
        "num_local_experts": config.router.num_experts if config.router else 0,
        "intermediate_size": config.d_expert if config.router else config.d_dense,
        "shared_intermediate_size": common.shared_width(config)
        if config.router
        else config.d_dense,
    }


def _tensors(spec: LayerSpec) -> common.Names:
    tensors = dict(granitemoe.GRANITE_TENSORS)
    tensors |= {name.replace("ffn.shared.", "ffn."): source for name, source in tensors.items()}
    if isinstance(spec.attention, Mamba2Config):
        tensors |= mamba2_tensors("mamba", spec.attention)
    return tensors


GRANITE_MOE_HYBRID = common.Family(
    architecture="GraniteMoeHybridForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": "auto",
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    has_experts=None,
    servers_tie_head=True,
    block_tensors=_tensors,
)
