"""NVIDIA Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention, experts or an MLP."""

import dataclasses
from typing import Any

from moe_jax.errors import require_choice
from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention
from moe_jax.hf.families.recurrent import (
    fused_linears,
    mamba2_tensors,
    read_step_limits,
    write_step_limits,
)
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.recurrent import Mamba2Config
from moe_jax.models.config import LayerSpec, ModelConfig

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"moe": "E", "mlp": "-"}
_KINDS = {"M": "mamba2", "*": "grouped", "E": "none", "-": "none"}
_MAMBA_KEYS = {
    "num_heads": "mamba_num_heads",
    "value_dim": "mamba_head_dim",
    "key_dim": "ssm_state_size",
    "conv_width": "conv_kernel",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _read_pattern(settings: common.Settings) -> str:
    """A letter for each layer."""
    if types := settings.get("layers_block_type") or settings.get("layer_types"):
        for kind in types:
            require_choice("each of layers_block_type", kind, _LETTERS)
        return "".join(map(_LETTERS.__getitem__, types))
    for letter in (pattern := settings["hybrid_override_pattern"]):
        require_choice("each of hybrid_override_pattern", letter, _KINDS)
    return pattern


def _read(settings: common.Settings) -> ModelConfig:
    only = {"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "attention_bias": False}
    common.require_settings(settings, **only)
    pattern = _read_pattern(settings)
    settings = {
        **settings,
        **{key: settings[older] for older, key in _OLDER_KEYS.items() if older in settings},
        "num_hidden_layers": len(pattern),
        "rms_norm_eps": settings["layer_norm_epsilon"],
    }
    ffn: dict[str, Any] = {"d_dense": settings["intermediate_size"]}
    if "E" in pattern:
        ffn = common.read_sigmoid_moe({**settings, "n_shared_experts": 1}) | {
            "d_shared": settings["moe_shared_expert_intermediate_size"],
            "d_latent": settings.get("moe_latent_size"),
            "dense_layers": tuple(i for i, letter in enumerate(pattern) if letter == "-"),
        }
    return common.read_decoder(
        settings,
        attention=dataclasses.replace(read_attention(settings), rope=None),
        recurrent=Mamba2Config(
            num_key_heads=settings["n_groups"],
            **{ours: settings[theirs] for ours, theirs in _MAMBA_KEYS.items()},
            **read_step_limits(settings.get("time_step_limit")),
        ),
        attention_cycle=tuple(map(_KINDS.__getitem__, pattern)),
        layers_without_ffn=tuple(i for i, letter in enumerate(pattern) if letter in "M*"),
        gated=False,
        activation="relu2",
        **ffn,
    )


def _letter(spec: LayerSpec) -> str:
    if spec.attention.kind == "none":
        return "E" if spec.router else "-"
    return "M" if isinstance(spec.attention, Mamba2Config) else "*"


def _write(config: Any) -> dict[str, Any]:
    settings = {
        "hybrid_override_pattern": "".join(map(_letter, config.layer_specs())),
        "num_key_value_heads": config.attention.num_kv_heads,
        "head_dim": config.attention.head_dim,
        "layer_norm_epsilon": config.norm_eps,
        "intermediate_size": config.d_dense or config.d_expert,
    }
    if isinstance(mamba := config.recurrent, Mamba2Config):
        settings |= {theirs: getattr(mamba, ours) for ours, theirs in _MAMBA_KEYS.items()}
        settings |= {"n_groups": mamba.key_heads} | write_step_limits(mamba)
    if config.router:
        settings |= common.write_deepseek_moe(config) | {
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": common.shared_width(config) or config.d_expert,
            "moe_latent_size": config.d_latent,
        }
        del settings["first_k_dense_replace"]
    return settings


def _tensors(spec: LayerSpec) -> common.Names:
    tensors: dict[str, Any] = dict.fromkeys(
        ("attention_norm.gain", "ffn_norm.gain"), as_is("norm.weight")
    )
    if isinstance(spec.attention, Mamba2Config):
        return {**tensors, **mamba2_tensors("mixer", spec.attention)}
    for ours in ("query", "key", "value", "output"):
        tensors |= fused_linears(f"mixer.{ours[0]}_proj", 1, **{ours: 1})
    for m in ("up", "down"):
        spellings = f"mixer.experts.{{expert}}.{m}_proj.weight", f"mixer.experts.{m}_proj"
        tensors[f"ffn.experts.{m}"] = [Source(name) for name in spellings]
    return tensors | {
        **common.mlp_tensors("ffn", "mixer"),
        **common.mlp_tensors("ffn.shared", "mixer.shared_experts"),
        "ffn.router.kernel": Source("mixer.gate.weight"),
        "ffn.router.bias": as_is("mixer.gate.e_score_correction_bias"),
        "ffn.latent_down.kernel": Source("mixer.fc1_latent_proj.weight"),
        "ffn.latent_up.kernel": Source("mixer.fc2_latent_proj.weight"),
    }


_ROOTS = "backbone", "model"
NEMOTRON_H = common.Family(
    architecture="NemotronHForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "norm_topk_prob": True,
    },
    has_experts=None,
    model_tensors={
        "embedding": [as_is(f"{root}.embeddings.weight") for root in _ROOTS],
        "readout.norm.gain": [as_is(f"{root}.norm_f.weight") for root in _ROOTS],
        "head": as_is("lm_head.weight"),
    },
    block_prefixes=tuple(f"{root}.layers.{{layer}}." for root in _ROOTS),
    block_tensors=_tensors,
)
