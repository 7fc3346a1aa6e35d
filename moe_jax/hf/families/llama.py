"""Llama, which is dense."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
)
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    return common.read_decoder(
        settings, attention=read_attention(settings), d_dense=settings["intermediate_size"]
    )


def _write(config: Any) -> dict[str, Any]:
    return write_attention(config.attention) | {"intermediate_size": config.d_dense}


LLAMA = common.Family(
    architecture="LlamaForCausalLM",
    read=_read,
    write=_write,
    has_experts=False,
    servers_tie_head=True,
    block_tensors={**common.ATTENTION_TENSORS, **common.mlp_tensors("ffn", "mlp")},
)
