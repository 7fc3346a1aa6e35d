"""OLMoE."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
)
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(
        settings, head_dim=settings["hidden_size"] / settings["num_attention_heads"]
    )
    normalize = settings.get("norm_topk_prob", False)
    return common.read_decoder(
        settings,
        attention=read_attention(settings, qk_norm="all_heads", clip=settings.get("clip_qkv")),
        router=common.read_router(
            settings, "num_experts", "num_local_experts", normalize=normalize
        ),
        d_expert=settings["intermediate_size"],
    )


def _write(config: Any) -> dict[str, Any]:
    return write_attention(config.attention) | {
        "clip_qkv": config.attention.clip and float(config.attention.clip),
        "num_experts": config.router.num_experts,
        "norm_topk_prob": config.router.normalize,
        "intermediate_size": config.d_expert,
    }


OLMOE = common.Family(
    architecture="OlmoeForCausalLM",
    read=_read,
    write=_write,
    defaults={"rms_norm_eps": 1e-5, "router_aux_loss_coef": 0.01},
    block_tensors={**common.ATTENTION_TENSORS, **common.FFN_TENSORS},
)
