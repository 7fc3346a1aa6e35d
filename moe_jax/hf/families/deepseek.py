"""DeepSeek-V2 and V3 (which R1 is too), and GLM-4.7-Flash: latent attention (MLA)."""

from typing import Any

from moe_jax.errors import require_choice
from moe_jax.hf.families import common
from moe_jax.hf.families.attention import (
    read_rope,
    rope_parameters,
    write_rope,
    yarn_magnitude,
)
from moe_jax.hf.sources import as_is
from moe_jax.layers.attention.mla import LatentAttentionConfig
from moe_jax.models.config import ModelConfig


def read_latent_attention(settings: common.Settings, interleaved: bool) -> LatentAttentionConfig:
    heads, parameters = settings["num_attention_heads"], rope_parameters(settings)
    common.require_settings(settings, num_key_value_heads=heads, sliding_window=None)
    common.require_settings({**settings, **parameters}, partial_rotary_factor=1.0)
    rope, scale = read_rope(parameters, settings), None
    head_dim, rope_dim = settings["qk_nope_head_dim"], settings["qk_rope_head_dim"]
    if (strength := parameters.get("mscale_all_dim")) and parameters.get("factor"):
        scale = yarn_magnitude(parameters["factor"], strength) ** 2 * (head_dim + rope_dim) ** -0.5
    return LatentAttentionConfig(
        num_heads=heads,
        kv_rank=settings["kv_lora_rank"],
        query_rank=settings.get("q_lora_rank", 1536),
        head_dim=head_dim,
        rope_dim=rope_dim,
        value_dim=settings["v_head_dim"],
        rope=rope,
        rope_pairs="adjacent" if interleaved else "halves",
        scale=scale,
        bias=settings.get("attention_bias", False),
    )


def _write_rope(attention: LatentAttentionConfig) -> dict[str, Any]:
    """vLLM, SGLang and DeepSeek's code take both scales from `mscale` and `mscale_all_dim`."""
    if attention.rope is None:
        return {}
    rope, yarn = write_rope(attention.rope), attention.rope.yarn
    if yarn and yarn.factor > 1:
        plain = (attention.head_dim + attention.rope_dim) ** -0.5
        of_all = ((attention.scale or plain) / plain) ** 0.5
        own, of_all = (
            round((magnitude - 1) / (yarn_magnitude(yarn.factor) - 1), 12)
            for magnitude in (yarn.magnitude * of_all, of_all)
        )
        rope["rope_scaling"] |= {"type": "yarn", "mscale": own, "mscale_all_dim": of_all}
        if own and of_all:  # transformers takes a zero for an absent key.
            del rope["rope_scaling"]["attention_factor"]
    return rope


def write_latent_attention(attention: LatentAttentionConfig) -> dict[str, Any]:
    return {
        **_write_rope(attention),
        "num_key_value_heads": attention.num_heads,
        "kv_lora_rank": attention.kv_rank,
        "q_lora_rank": attention.query_rank,
        "qk_nope_head_dim": attention.head_dim,
        "qk_rope_head_dim": attention.rope_dim,
        "v_head_dim": attention.value_dim,
        "rope_interleave": attention.rope_pairs == "adjacent",
        "attention_bias": attention.bias,
    }


def _write_v3(config: Any) -> dict[str, Any]:
    router = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    return write_latent_attention(config.attention) | common.write_deepseek_moe(config) | router


def _read_v3(settings: common.Settings, **particulars: Any) -> ModelConfig:
    common.require_settings(settings, scoring_func="sigmoid", topk_method="noaux_tc")
    return common.read_decoder(
        settings,
        attention=read_latent_attention(settings, settings.get("rope_interleave", True)),
        **common.read_sigmoid_moe(settings) | particulars,
    )


def _write_v2(config: Any) -> dict[str, Any]:
    method = "group_limited_greedy" if config.router.groups else "greedy"
    return _write_v3(config) | {"scoring_func": "softmax", "topk_method": method}


def _read_v2(settings: common.Settings) -> ModelConfig:
    # transformers ignores norm_topk_prob here, and DeepSeek's own code does not.
    common.require_settings(
        settings, scoring_func="softmax", norm_topk_prob=False, rope_interleave=True
    )
    method = settings.get("topk_method", "greedy")
    require_choice("topk_method", method, ("greedy", "group_limited_greedy"))
    if method == "greedy":
        settings = {**settings, "n_group": 1, "topk_group": 1}
    return common.read_decoder(
        settings,
        attention=read_latent_attention(settings, interleaved=True),
        **common.read_deepseek_moe(settings, rated_by=1, normalize=False),
    )


DEEPSEEK_TENSORS: common.Names = {
    **common.ATTENTION_TENSORS,
    **common.FFN_TENSORS,
    **common.linear_tensors(query_down="q_a_proj", kv_down="kv_a_proj_with_mqa", kv_up="kv_b_proj"),
    **common.linear_tensors(query_up="q_b_proj"),
    "attention.query_norm.gain": as_is("self_attn.q_a_layernorm.weight"),
    "attention.kv_norm.gain": as_is("self_attn.kv_a_layernorm.weight"),
}
DEEPSEEK_V2 = common.Family(
    architecture="DeepseekV2ForCausalLM",
    read=_read_v2,
    write=_write_v2,
    defaults={"n_shared_experts": 2},
    attention=LatentAttentionConfig,
    block_tensors=DEEPSEEK_TENSORS,
)
DEEPSEEK_V3 = common.Family(
    architecture="DeepseekV3ForCausalLM",
    read=_read_v3,
    write=_write_v3,
    defaults={
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "first_k_dense_replace": 3,
    },
    # The second is how transformers saves this model inside Kimi-K2.5.
    block_prefixes=("model.layers.{layer}.", "model.blocks.{layer}."),
    attention=LatentAttentionConfig,
    block_tensors=DEEPSEEK_TENSORS,
)
GLM4_MOE_LITE = common.Family(
    architecture="Glm4MoeLiteForCausalLM",
    read=lambda settings: _read_v3(settings, **common.read_dense_layers(settings, first=1)),
    write=lambda config: _write_v3(config) | common.write_dense_layers(config),
    defaults={
        "q_lora_rank": 768,
        "rms_norm_eps": 1e-5,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
    },
    attention=LatentAttentionConfig,
    block_tensors=DEEPSEEK_TENSORS,
)
