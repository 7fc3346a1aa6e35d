"""Mixtral."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
)
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, attention_bias=False)
    return common.read_decoder(
        settings,
        attention=read_attention(settings, window=settings.get("sliding_window")),
        router=common.read_router(settings, "num_local_experts", "num_experts"),
        d_expert=settings["intermediate_size"],
    )


def _write(config: Any) -> dict[str, Any]:
    return write_attention(config.attention) | {
        "sliding_window": config.attention.window,
        "num_local_experts": config.router.num_experts,
        "intermediate_size": config.d_expert,
    }


MIXTRAL_TENSORS: common.Names = {
    **common.ATTENTION_TENSORS,
    "ffn.router.kernel": [Source("block_sparse_moe.gate.weight"), Source("mlp.gate.weight")],
    **{
        f"ffn.experts.{ours}": [
            Source(f"block_sparse_moe.experts.{{expert}}.{theirs}.weight"),
            common.FUSED_EXPERTS[ours],
        ]
        for ours, theirs in {"gate": "w1", "down": "w2", "up": "w3"}.items()
    },
}
MIXTRAL = common.Family(
    architecture="MixtralForCausalLM",
    read=_read,
    write=_write,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    block_tensors=MIXTRAL_TENSORS,
)
