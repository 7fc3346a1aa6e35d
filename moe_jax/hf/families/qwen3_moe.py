"""Qwen3 MoE."""

from moe_jax.hf.families import common
from moe_jax.hf.sources import Source
from moe_jax.models.config import ModelConfig
from moe_jax.routing import RouterConfig


def _config(settings: common.Settings) -> ModelConfig:
    window = settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None
    dense_layers = tuple(
        layer
        for layer in range(settings["num_hidden_layers"])
        if layer in (settings.get("mlp_only_layers") or ())
        or (layer + 1) % settings.get("decoder_sparse_step", 1)
    )
    return common.read_decoder(
        settings,
        attention=common.read_attention(
            {"num_key_value_heads": 4, **settings}, qk_norm=True, window=window
        ),
        router=RouterConfig(
            settings.get("num_local_experts") or settings["num_experts"],
            settings["num_experts_per_tok"],
            normalize=settings.get("norm_topk_prob", False),
            **common.read_balance_loss(settings),
        ),
        d_expert=settings["moe_intermediate_size"],
        dense_layers=dense_layers,
        d_dense=settings.get("intermediate_size"),
    )


def _experts(matrix: str, fused: Source) -> list[Source]:
    return [Source(f"mlp.experts.{{expert}}.{matrix}_proj.weight"), fused]


QWEN3_MOE = common.Family(
    _config,
    common.MODEL_TENSORS,
    {
        **common.ATTENTION_TENSORS,
        "ffn.router.kernel": Source("mlp.gate.weight"),
        "ffn.experts.gate": _experts("gate", Source("mlp.experts.gate_up_proj", "gate_half")),
        "ffn.experts.up": _experts("up", Source("mlp.experts.gate_up_proj", "up_half")),
        "ffn.experts.down": _experts("down", Source("mlp.experts.down_proj")),
        **{f"ffn.{m}.kernel": Source(f"mlp.{m}_proj.weight") for m in ("gate", "up", "down")},
    },
)
