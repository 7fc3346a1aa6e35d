"""MiniMax-M2: Mixtral's layout, with a sigmoid router and a QK norm over all heads."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, write_attention, write_rotary_share
from moe_jax.hf.families.mixtral import MIXTRAL_TENSORS
from moe_jax.hf.sources import as_is
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, attention_bias=False, scoring_func="sigmoid")
    if width := settings.get("rotary_dim"):
        settings = {"partial_rotary_factor": width / settings["head_dim"], **settings}
    router = {"score": "sigmoid", "bias_update": "sign"}
    return common.read_decoder(
        settings,
        attention=read_attention(settings, partial=True, qk_norm="all_heads"),
        router=common.read_router(settings, "num_local_experts", "num_experts", **router),
        d_expert=settings["intermediate_size"],
    )


def _write(config: Any) -> dict[str, Any]:
    attention = config.attention
    return {
        **write_attention(attention),
        **write_rotary_share(attention),
        "rotary_dim": attention.rope_dim or attention.head_dim,
        "num_local_experts": config.router.num_experts,
        "intermediate_size": config.d_expert,
    }


MINIMAX_M2 = common.Family(
    architecture="MiniMaxM2ForCausalLM",
    read=_read,
    write=_write,
    defaults={"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6},
    block_tensors={
        **MIXTRAL_TENSORS,
        "ffn.router.bias": [
            as_is(f"{module}.e_score_correction_bias") for module in ("block_sparse_moe", "mlp")
        ],
    },
)
