"""RoPE and grouped-query attention, from config.json and back."""

import math
from typing import Any

from moe_jax.errors import require_choice
from moe_jax.hf.families.common import Settings, require_settings
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.layers.rope import Llama3Scaling, Rope, Yarn


def rope_parameters(settings: Settings) -> Settings:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_rope(parameters: Settings, settings: Settings) -> Rope:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    require_choice("rope_type", kind, ("default", "linear", "llama3", "yarn"))
    theta = parameters.get("rope_theta") or settings.get("rope_theta") or 10_000.0
    if kind in ("default", "linear"):
        return Rope(theta, linear=parameters["factor"] if kind == "linear" else 1.0)

    key = "original_max_position_embeddings"
    original = settings.get(key) or parameters.get(key) or settings["max_position_embeddings"]
    factor = parameters["factor"] or settings["max_position_embeddings"] / original
    if kind == "llama3":
        bounds = parameters["low_freq_factor"], parameters["high_freq_factor"]
        return Rope(theta, llama3=Llama3Scaling(factor, original, *bounds))

    magnitude = yarn_magnitude(factor)
    if (own := parameters.get("mscale")) and (of_all := parameters.get("mscale_all_dim")):
        magnitude = yarn_magnitude(factor, own) / yarn_magnitude(factor, of_all)
    magnitude = parameters.get("attention_factor") or magnitude
    betas = parameters.get("beta_fast") or 32.0, parameters.get("beta_slow") or 1.0
    return Rope(theta, Yarn(factor, original, *betas, magnitude, parameters.get("truncate", True)))


def write_rope(rope: Rope) -> dict[str, Any]:
    """In the older spelling, which every reader knows."""
    scaling: dict[str, Any] | None = None
    if rope.linear != 1:
        scaling = {"rope_type": "linear", "factor": float(rope.linear)}
    if llama3 := rope.llama3:
        scaling = {
            "rope_type": "llama3",
            "low_freq_factor": llama3.low,
            "high_freq_factor": llama3.high,
        }
    if yarn := rope.yarn:
        scaling = {"rope_type": "yarn", "beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
        scaling |= {"attention_factor": yarn.magnitude, "truncate": yarn.truncate}
    settings: dict[str, Any] = {"rope_theta": float(rope.theta), "rope_scaling": scaling}
    if scaling and (stretch := rope.yarn or rope.llama3):
        scaling["factor"] = float(stretch.factor)
        scaling["original_max_position_embeddings"] = stretch.original_length
        settings["max_position_embeddings"] = round(stretch.factor * stretch.original_length)
    return settings


def read_attention(
    settings: Settings, *, partial: bool = False, **particulars: Any
) -> AttentionConfig:
    """`partial` says that the family can turn only part of a head."""
    heads, parameters = settings["num_attention_heads"], rope_parameters(settings)
    head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
    key = "partial_rotary_factor"
    share = parameters.get(key) or settings.get(key) or 1.0
    if not partial:
        require_settings({key: share}, partial_rotary_factor=1.0)
    if "window" not in particulars:
        require_settings(settings, sliding_window=None)
    require_settings(settings, rope_interleaved=False)
    bias = settings.get("attention_bias", False)
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        rope=read_rope(parameters, settings),
        rope_dim=None if share == 1 else int(head_dim * share),
        **{"bias": bias, "output_bias": bias} | particulars,
    )


def write_rotary_share(attention: AttentionConfig) -> dict[str, Any]:
    share = (attention.rope_dim or attention.head_dim) / attention.head_dim
    return {"partial_rotary_factor": share}


def write_attention(attention: AttentionConfig) -> dict[str, Any]:
    rope, yarn = (write_rope(attention.rope), attention.rope.yarn) if attention.rope else ({}, None)
    if yarn and not math.isclose(yarn.magnitude, usual := yarn_magnitude(yarn.factor)):
        rope["rope_scaling"]["attn_factor"] = yarn.magnitude / usual  # As SGLang reads it.
    return {
        "num_key_value_heads": attention.num_kv_heads,
        "head_dim": attention.head_dim,
        "attention_bias": attention.bias,
        **rope,
    }
