"""Microsoft's Phi-3.5-MoE: the SparseMixer router, LayerNorms, LongRoPE and a head with a bias."""

import dataclasses
from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, rope_parameters, write_attention
from moe_jax.hf.families.mixtral import MIXTRAL_TENSORS
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.rope import LongRope, Rope
from moe_jax.models.config import ModelConfig
from moe_jax.routing.selectors import SPARSEMIXER_EPSILON

_ORIGINAL = "original_max_position_embeddings"


def _read_long_rope(parameters: common.Settings, settings: common.Settings) -> LongRope:
    """As in transformers, the short factors hold at every length."""
    common.require_settings(parameters, long_mscale=parameters["short_mscale"])
    original = parameters.get(_ORIGINAL) or settings[_ORIGINAL]
    return LongRope(tuple(parameters["short_factor"]), original, parameters["short_mscale"])


def _read(settings: common.Settings) -> ModelConfig:
    # Here that key is no noise, but the width of SparseMixer's band of candidates.
    common.require_settings(settings, router_jitter_noise=SPARSEMIXER_EPSILON)
    parameters, long = rope_parameters(settings), None
    if parameters.get("rope_type", parameters.get("type")) == "longrope":
        long = _read_long_rope(parameters, settings)
    else:  # transformers scales every other kind by LongRoPE's keys too.
        common.require_settings(parameters, rope_type="default", type="default")
    plain = {**settings, "rope_scaling": {**parameters, "rope_type": "default"}}
    attention = read_attention(plain, window=settings.get("sliding_window"))
    rope = dataclasses.replace(attention.rope or Rope(), long=long)
    router = {"select": "sparsemixer", "normalize": False, "jitter": settings["input_jitter_noise"]}
    return common.read_decoder(
        {**settings, "router_jitter_noise": None},
        attention=dataclasses.replace(attention, rope=rope),
        router=common.read_router(settings, "num_local_experts", **router),
        d_expert=settings["intermediate_size"],
        norm="layer",
        head_bias=settings.get("lm_head_bias", False),
    )


def _write(config: Any) -> dict[str, Any]:
    settings = write_attention(config.attention) | {
        "sliding_window": config.attention.window,
        "num_local_experts": config.router.num_experts,
        "intermediate_size": config.d_expert,
        "lm_head_bias": config.head_bias,
    }
    if long := config.attention.rope and config.attention.rope.long:
        settings["rope_scaling"] = {
            "rope_type": "longrope",
            _ORIGINAL: long.original_length,
            **{key: list(long.factors) for key in ("short_factor", "long_factor")},
            **dict.fromkeys(("short_mscale", "long_mscale"), long.magnitude),
        }
    return settings


PHIMOE = common.Family(
    architecture="PhimoeForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "input_jitter_noise": 0.0,
    },
    model_tensors={
        **common.MODEL_TENSORS,
        "readout.norm.bias": as_is("model.norm.bias"),
        "head_bias": as_is("lm_head.bias"),
    },
    block_tensors={
        **MIXTRAL_TENSORS,
        "attention_norm.bias": as_is("input_layernorm.bias"),
        "ffn_norm.bias": as_is("post_attention_layernorm.bias"),
        "ffn.router.kernel": [Source("block_sparse_moe.gate.weight"), Source("mlp.router.weight")],
    },
)
