"""Meituan's LongCat-Flash: shortcut-connected experts, some of which return their input."""

import dataclasses
from typing import Any

from moe_jax.errors import require
from moe_jax.hf.families import common
from moe_jax.hf.families.deepseek import DEEPSEEK_V3, read_latent_attention, write_latent_attention
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention.mla import LatentAttentionConfig
from moe_jax.models.config import ModelConfig
from moe_jax.routing import RouterConfig


def _correction(d_model: int, rank: int | None) -> float:
    """Gives what comes through a narrow latent the variance of what does not."""
    return (d_model / (rank or d_model)) ** 0.5


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, mla_scale_q_lora=True, mla_scale_kv_lora=True)
    common.require_settings(settings, zero_expert_type="identity", router_bias=False)
    common.require_settings(settings, norm_topk_prob=False, head_dim=settings["qk_rope_head_dim"])
    d_model, plain = settings["hidden_size"], read_latent_attention(settings, interleaved=True)
    require(plain.query_rank, "q_lora_rank cannot be null")
    attention = dataclasses.replace(
        plain,
        scale=plain.logit_scale * _correction(d_model, plain.query_rank),
        latent_scale=_correction(d_model, plain.kv_rank),
    )
    router = RouterConfig(
        settings["n_routed_experts"],
        settings["moe_topk"],
        zero_experts=settings["zero_expert_num"] or 0,
        normalize=False,
        scale=settings["routed_scaling_factor"],
        bias_update="sign",
    )
    return common.read_decoder(
        {**settings, "num_hidden_layers": settings["num_layers"]},
        block="shortcut",
        attention=attention,
        router=router,
        d_expert=settings["expert_ffn_hidden_size"],
        d_dense=settings["ffn_hidden_size"],
    )


def _write(config: Any) -> dict[str, Any]:
    attention, router = config.attention, config.router
    scale = attention.logit_scale / _correction(config.d_model, attention.query_rank)
    return write_latent_attention(dataclasses.replace(attention, scale=scale)) | {
        "num_layers": config.num_layers,
        "num_hidden_layers": 2 * config.num_layers,  # transformers counts the attentions.
        "head_dim": attention.rope_dim,
        "qk_head_dim": attention.head_dim + attention.rope_dim,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "ffn_hidden_size": config.d_dense or config.d_expert,
        "expert_ffn_hidden_size": config.d_expert,
        "n_routed_experts": router.num_experts,
        "zero_expert_num": router.zero_experts,
        "zero_expert_type": "identity",
        "moe_topk": router.top_k,
        "routed_scaling_factor": float(router.scale),
    }


def _half(index: int, attention: str, mlp: str, mlp_norm: str) -> common.Names:
    """One of a layer's two attentions and MLPs, under these names of ours."""
    of_v3: Any = DEEPSEEK_V3.block_tensors
    return {
        f"{attention}_norm.gain": as_is(f"input_layernorm.{index}.weight"),
        f"{mlp_norm}.gain": as_is(f"post_attention_layernorm.{index}.weight"),
        **common.mlp_tensors(mlp, f"mlps.{index}"),
        **{
            attention + name.removeprefix("attention"): dataclasses.replace(
                source, name=source.name.replace("self_attn.", f"self_attn.{index}.")
            )
            for name, source in of_v3.items()
            if name.startswith("attention.")
        },
    }


LONGCAT_FLASH = common.Family(
    architecture="LongcatFlashForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e7,
        "zero_expert_num": 256,
        "routed_scaling_factor": 6.0,
    },
    attention=LatentAttentionConfig,
    block_tensors={
        **common.FFN_TENSORS,
        **_half(0, "attention", "mlp", "ffn_norm"),
        **_half(1, "second_attention", "second_mlp", "second_mlp_norm"),
        "ffn.router.kernel": Source("mlp.router.classifier.weight"),
        "ffn.router.bias": as_is("mlp.router.e_score_correction_bias"),
    },
)
