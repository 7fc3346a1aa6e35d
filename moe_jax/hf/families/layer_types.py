"""Families whose sliding-window and full layers each have a RoPE and heads of their own."""

from typing import Any

from moe_jax.hf.families.attention import read_attention, write_rope
from moe_jax.hf.families.common import Settings
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.layers.rope import Rope
from moe_jax.models.config import ModelConfig

SLIDING, FULL = "sliding_attention", "full_attention"


def read_attention_of_type(
    settings: Settings, kind: str, rope: Settings, **particulars: Any
) -> AttentionConfig:
    """`rope` is that type's entry of `rope_parameters`, and no other key has a say in it."""
    unread = dict.fromkeys(("rope_scaling", "rope_theta", "partial_rotary_factor"))
    window = settings["sliding_window"] if kind == SLIDING else None
    own = {**settings, **unread, "rope_parameters": rope}
    return read_attention(own, window=window, **particulars)


def attention_by_type(config: ModelConfig) -> dict[str, Any]:
    return {SLIDING: config.attention, FULL: config.full_attention or config.attention}


def write_rope_of_type(rope: Rope | None) -> dict[str, Any]:
    written = write_rope(rope or Rope())
    scaling = written["rope_scaling"] or {"rope_type": "default"}
    return scaling | {"rope_theta": written["rope_theta"]}
