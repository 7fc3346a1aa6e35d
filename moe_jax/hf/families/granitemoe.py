"""IBM Granite MoE."""

from moe_jax.hf.families import common
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig
from moe_jax.routing import RouterConfig


def _config(settings: common.Settings) -> ModelConfig:
    return common.read_decoder(
        settings,
        attention=common.read_attention(settings, scale=settings.get("attention_multiplier", 1.0)),
        router=RouterConfig(
            settings["num_local_experts"],
            settings["num_experts_per_tok"],
            select_by="logit",
            **common.read_balance_loss(settings),
        ),
        d_expert=settings["intermediate_size"],
        embedding_scale=settings.get("embedding_multiplier", 1.0),
        residual_scale=settings.get("residual_multiplier", 1.0),
        logit_scale=1 / settings.get("logits_scaling", 1.0),
    )


_GATE_UP = "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"
_DOWN = "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"
_ROUTER = "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"

GRANITE_MOE = common.Family(
    _config,
    common.MODEL_TENSORS,
    {
        **common.ATTENTION_TENSORS,
        "ffn.router.kernel": [Source(name) for name in _ROUTER],
        "ffn.experts.gate": [Source(name, "gate_half") for name in _GATE_UP],
        "ffn.experts.up": [Source(name, "up_half") for name in _GATE_UP],
        "ffn.experts.down": [Source(name) for name in _DOWN],
    },
)
