"""What a family is, and the parts that most families share."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from moe_jax.errors import InputError, require, require_choice
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention import AttentionConfig
from moe_jax.layers.rope import Rope, Yarn
from moe_jax.models.config import ModelConfig

Settings = Mapping[str, Any]
"""The content of config.json."""

Names = Mapping[str, Source | list[Source]]
"""From the decoder's name for an array to its source, or to several spellings of it."""


@dataclasses.dataclass(frozen=True)
class Family:
    config: Callable[[Settings], ModelConfig]
    model_tensors: Names
    block_tensors: Names
    """Relative to a block."""
    block_prefixes: tuple[str, ...] = ("model.layers.{layer}.",)
    mtp_prefix: str | None = None

    def sources(self, name: str) -> list[Source]:
        names, key, prefixes = self.model_tensors, name, [""]
        if name.startswith("layers."):
            _, layer, key = name.split(".", 2)
            names, prefixes = (
                self.block_tensors,
                [p.format(layer=layer) for p in self.block_prefixes],
            )
        elif name.startswith("mtp.block.") and self.mtp_prefix:
            names, key, prefixes = self.block_tensors, name.split(".", 2)[2], [self.mtp_prefix]
        require(key in names, f"the config asks for {name}, which this family does not store")
        found = names[key]
        return [
            dataclasses.replace(source, name=prefix + source.name)
            for prefix in prefixes
            for source in (found if isinstance(found, list) else [found])
        ]

    def with_optional_parts(self, config: ModelConfig, stored: Collection[str]) -> ModelConfig:
        """transformers drops the MTP block when it saves, yet keeps it in the config."""
        prefix = self.mtp_prefix
        has_mtp = prefix is not None and any(name.startswith(prefix) for name in stored)
        return dataclasses.replace(config, mtp=has_mtp)


def require_settings(settings: Settings, **only: Any) -> None:
    """Refuses other values of keys that would change the result."""
    for key, supported in only.items():
        if settings.get(key) not in (None, supported):
            raise InputError(f"{key}={settings[key]!r} is not supported, only {supported!r}")


def read_rope(parameters: Settings, settings: Settings) -> Rope:
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    require_choice("rope_type", kind, ("default", "yarn"))
    theta = parameters.get("rope_theta") or settings.get("rope_theta") or 10_000.0
    if kind == "default":
        return Rope(theta)

    require_settings(parameters, truncate=True, mscale=None, mscale_all_dim=None)
    original = parameters.get("original_max_position_embeddings")
    original = original or settings["max_position_embeddings"]
    factor = parameters["factor"] or settings["max_position_embeddings"] / original
    magnitude = parameters.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    betas = parameters.get("beta_fast") or 32.0, parameters.get("beta_slow") or 1.0
    return Rope(theta, Yarn(factor, original, *betas, magnitude))


def rope_parameters(settings: Settings) -> Settings:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def read_attention(settings: Settings, **particulars: Any) -> AttentionConfig:
    heads = settings["num_attention_heads"]
    require_settings(rope_parameters(settings), partial_rotary_factor=1.0)
    require_settings(settings, partial_rotary_factor=1.0, quantization_config=None)
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        rope=read_rope(rope_parameters(settings), settings),
        bias=settings.get("attention_bias", False),
        **particulars,
    )


def read_decoder(settings: Settings, **particulars: Any) -> ModelConfig:
    require_settings(settings, hidden_act="silu", attention_dropout=0.0)
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        d_model=settings["hidden_size"],
        num_layers=settings["num_hidden_layers"],
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tie_embeddings=settings.get("tie_word_embeddings", False),
        **particulars,
    )


def read_balance_loss(settings: Settings) -> dict[str, Any]:
    """transformers adds its loss only with `output_router_logits`, and without 1/top_k."""
    if not settings.get("output_router_logits"):
        return {}
    coefficient = settings.get("router_aux_loss_coef", 0.001) * settings["num_experts_per_tok"]
    return {"expert_loss": coefficient, "loss_scope": "all_layers"}


MODEL_TENSORS: Names = {
    "embedding": as_is("model.embed_tokens.weight"),
    "readout.norm.gain": as_is("model.norm.weight"),
    "head": as_is("lm_head.weight"),
}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
ATTENTION_TENSORS: Names = {
    "attention_norm.gain": as_is("input_layernorm.weight"),
    "ffn_norm.gain": as_is("post_attention_layernorm.weight"),
    "attention.query_norm.gain": as_is("self_attn.q_norm.weight"),
    "attention.key_norm.gain": as_is("self_attn.k_norm.weight"),
    **{f"attention.{a}.kernel": Source(f"self_attn.{b}.weight") for a, b in _PROJECTIONS.items()},
    **{f"attention.{a}.bias": as_is(f"self_attn.{b}.bias") for a, b in _PROJECTIONS.items()},
}
