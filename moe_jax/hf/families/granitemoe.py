"""IBM Granite MoE, without and with a shared expert."""

import dataclasses
from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
)
from moe_jax.hf.sources import FIRST_HALF, SECOND_HALF, Source
from moe_jax.models.config import ModelConfig


def read_granite(settings: common.Settings, **ffn: Any) -> ModelConfig:
    """The attention and the four multipliers of every Granite."""
    return common.read_decoder(
        settings,
        attention=read_attention(settings, scale=settings.get("attention_multiplier", 1.0)),
        embedding_scale=settings.get("embedding_multiplier", 1.0),
        residual_scale=settings.get("residual_multiplier", 1.0),
        logit_scale=1 / settings.get("logits_scaling", 1.0),
        **ffn,
    )


def write_granite(config: Any) -> dict[str, Any]:
    return write_attention(config.attention) | {
        "attention_multiplier": config.attention.scale or config.attention.head_dim**-0.5,
        "embedding_multiplier": config.embedding_scale,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": 1 / config.logit_scale,
    }


def _read(settings: common.Settings) -> ModelConfig:
    router = common.read_router(settings, "num_local_experts", select_by="logit")
    return read_granite(settings, router=router, d_expert=settings["intermediate_size"])


def _write(config: Any) -> dict[str, Any]:
    experts = {"num_local_experts": config.router.num_experts, "intermediate_size": config.d_expert}
    return write_granite(config) | experts


def _read_shared(settings: common.Settings) -> ModelConfig:
    width = settings.get("shared_intermediate_size") or None
    return dataclasses.replace(_read(settings), shared_experts=int(bool(width)), d_shared=width)


def _write_shared(config: Any) -> dict[str, Any]:
    return _write(config) | {"shared_intermediate_size": common.shared_width(config)}


_GATE_UP = "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"
_DOWN = "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"
_ROUTER = "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"

GRANITE_TENSORS: common.Names = {
    **common.ATTENTION_TENSORS,
    "ffn.router.kernel": [Source(name) for name in _ROUTER],
    "ffn.experts.gate": [Source(name, part=FIRST_HALF) for name in _GATE_UP],
    "ffn.experts.up": [Source(name, part=SECOND_HALF) for name in _GATE_UP],
    "ffn.experts.down": [Source(name) for name in _DOWN],
    "ffn.shared.gate.kernel": Source("shared_mlp.input_linear.weight", part=FIRST_HALF),
    "ffn.shared.up.kernel": Source("shared_mlp.input_linear.weight", part=SECOND_HALF),
    "ffn.shared.down.kernel": Source("shared_mlp.output_linear.weight"),
}
GRANITE_MOE = common.Family(
    architecture="GraniteMoeForCausalLM",
    read=_read,
    write=_write,
    servers_tie_head=True,
    block_tensors=GRANITE_TENSORS,
)
GRANITE_MOE_SHARED = dataclasses.replace(
    GRANITE_MOE, architecture="GraniteMoeSharedForCausalLM", read=_read_shared, write=_write_shared
)
