"""Tencent's Hy3: Qwen3's attention and DeepSeek-V3's router, under names of its own."""

from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, write_attention
from moe_jax.hf.sources import Source, as_is
from moe_jax.models.config import ModelConfig

_KEYS = {
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "routed_scaling_factor": "router_scaling_factor",
}
"""From DeepSeek's to Tencent's."""


def _read(settings: common.Settings) -> ModelConfig:
    usual = {**settings, **{key: settings[own] for key, own in _KEYS.items()}}
    usual |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    return common.read_decoder(
        settings,
        attention=read_attention(settings, qk_norm=True),
        **common.read_sigmoid_moe(usual) | common.read_dense_layers(settings, first=1),
    )


def _write(config: Any) -> dict[str, Any]:
    moe = common.write_deepseek_moe(config)
    del moe["n_group"], moe["topk_group"], moe["norm_topk_prob"]
    renamed = {_KEYS.get(key, key): value for key, value in moe.items()}
    return write_attention(config.attention) | renamed | common.write_dense_layers(config)


_SHARED = [common.mlp_tensors("ffn.shared", f"mlp.shared_{name}") for name in ("mlp", "experts")]

HY_V3 = common.Family(
    architecture="HYV3ForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11_158_840.0,
        "num_shared_experts": 1,
        "router_scaling_factor": 2.826,
    },
    block_tensors={
        **common.ATTENTION_TENSORS,
        **common.FFN_TENSORS,
        "ffn.router.kernel": [Source("mlp.router.gate.weight"), Source("mlp.gate.weight")],
        "ffn.router.bias": [as_is("mlp.expert_bias"), as_is("mlp.e_score_correction_bias")],
        **{name: [spelling[name] for spelling in _SHARED] for name in _SHARED[0]},
    },
)
