"""OpenAI's gpt-oss."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    rope_parameters,
    write_attention,
)
from moe_jax.hf.sources import Part, Source, as_is
from moe_jax.models.config import ModelConfig

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read(settings: common.Settings) -> ModelConfig:
    layers = settings["num_hidden_layers"]
    types = (
        settings.get("layer_types") or (["sliding_attention", "full_attention"] * layers)[:layers]
    )
    settings = {**settings, "rope_scaling": rope_parameters(settings) or _YARN}
    return common.read_decoder(
        settings,
        attention=read_attention(settings, window=settings["sliding_window"], sink=True),
        full_layers=common.read_full_layers(types, settings),
        router=common.read_router(settings, "num_local_experts", "num_experts", select_by="logit"),
        d_expert=settings["intermediate_size"],
        moe_biases=True,
        swiglu_limit=settings["swiglu_limit"],
        swiglu_alpha=settings["swiglu_alpha"],
        swiglu_offset=1.0,
    )


def _write(config: Any) -> dict[str, Any]:
    attention = write_attention(config.attention)
    return attention | {
        "rope_scaling": attention.get("rope_scaling") or {"rope_type": "default"},
        "sliding_window": config.attention.window or 128,
        "layer_types": common.write_layer_types(config),
        "num_local_experts": config.router.num_experts,
        "intermediate_size": config.d_expert,
        "swiglu_limit": float(config.swiglu_limit or 7),
        "swiglu_alpha": float(config.swiglu_alpha),
    }


GPT_OSS = common.Family(
    architecture="GptOssForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    block_tensors={
        **common.ATTENTION_TENSORS,
        "attention.sink": as_is("self_attn.sinks"),
        "ffn.router.kernel": Source("mlp.router.weight"),
        "ffn.router.logit_bias": as_is("mlp.router.bias"),
        **{
            f"ffn.experts.{ours}{bias}": Source(f"mlp.experts.{theirs}{bias}", "same", part)
            for ours, theirs, part in (
                ("gate", "gate_up_proj", Part(0, (1, 1), groups=None)),
                ("up", "gate_up_proj", Part(1, (1, 1), groups=None)),
                ("down", "down_proj", Part()),
            )
            for bias in ("", "_bias")
        },
    },
)
