"""GLM-4.5 and its successors."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_attention,
    write_attention,
    write_rotary_share,
)
from moe_jax.models.config import ModelConfig


def _read(settings: common.Settings) -> ModelConfig:
    qk_norm = settings.get("use_qk_norm", False)
    return common.read_decoder(
        settings,
        attention=read_attention(settings, partial=True, qk_norm=qk_norm, output_bias=False),
        **common.read_sigmoid_moe(settings),
    )


def _write(config: Any) -> dict[str, Any]:
    attention = config.attention
    return {
        **write_attention(attention),
        **common.write_deepseek_moe(config),
        **write_rotary_share(attention),
        "use_qk_norm": bool(attention.qk_norm),
    }


GLM4_MOE = common.Family(
    architecture="Glm4MoeForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
    block_tensors={**common.ATTENTION_TENSORS, **common.FFN_TENSORS},
)
