"""DeepSeek-V3.2, GLM-5 and Hy4: DeepSeek-V3 with sparse latent attention (DSA)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moe_jax.errors import require, require_choice
from moe_jax.hf.families import common
from moe_jax.hf.families.deepseek import DEEPSEEK_TENSORS, DEEPSEEK_V3
from moe_jax.hf.families.deepseek_v4 import gate_tensors
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention.dsa import SparseLatentAttentionConfig
from moe_jax.layers.attention.token_indexer import TokenIndexerConfig
from moe_jax.layers.residual import HyperConfig
from moe_jax.models.config import ModelConfig

KINDS = {"full": "sparse_latent", "shared": "sparse_latent_shared"}
"""Of each of `indexer_types`."""


def read_dsa(
    settings: common.Settings, kinds: Sequence[str], indexer: dict[str, Any], **attention: Any
) -> ModelConfig:
    """`indexer` and `attention` are the family's own fields of those configs."""
    common.require_settings(settings, rope_interleave=True)
    config = DEEPSEEK_V3.read(settings)
    sizes = {"num_heads": "index_n_heads", "head_dim": "index_head_dim", "top_k": "index_topk"}
    indexer = indexer | {field: settings[key] for field, key in sizes.items()}
    # transformers gives the indexer no loss, and so no gradient.
    attention |= {"kind": "sparse_latent", "indexer": TokenIndexerConfig(loss=0.0, **indexer)}
    return dataclasses.replace(
        config,
        attention=SparseLatentAttentionConfig(**vars(config.attention) | attention),
        attention_prefix=tuple(kinds) if set(kinds) != {"sparse_latent"} else (),
        **common.read_dense_layers(settings, first=settings["first_k_dense_replace"]),
    )


def write_dsa(config: Any) -> dict[str, Any]:
    indexer = config.attention.indexer
    return {
        **DEEPSEEK_V3.write(config),
        **common.write_dense_layers(config),
        "index_n_heads": indexer.num_heads,
        "index_head_dim": indexer.head_dim,
        "index_topk": indexer.top_k,
    }


def read_glm_sharing(settings: common.Settings) -> list[str]:
    """GLM spells it as a list, as a pattern such as "FSSF", or as a period."""
    period = max(settings.get("index_topk_freq", 1), 1)
    offset = settings.get("index_skip_topk_offset", 2)
    layers = range(settings["num_hidden_layers"])
    periodic = ["shared" if max(i + 1 - offset, 0) % period else "full" for i in layers]
    types = settings.get("indexer_types") or settings.get("index_topk_pattern") or periodic
    return _kinds([{"F": "full", "S": "shared"}.get(x, x) for x in types], settings)


def write_sharing(config: ModelConfig) -> dict[str, Any]:
    specs = config.layer_specs()
    return {"indexer_types": ["shared" if x.attention.reuses_choices else "full" for x in specs]}


def _kinds(types: Sequence[str], settings: common.Settings) -> list[str]:
    layers = settings["num_hidden_layers"]
    require(len(types) >= layers, f"indexer_types must name all {layers} layers")
    for kind in types:
        require_choice("each of indexer_types", kind, KINDS)
    return [KINDS[kind] for kind in types[:layers]]


def _read_v32(settings: common.Settings) -> ModelConfig:
    # transformers would ignore these, and servers would not.
    common.require_settings(
        settings, indexer_rope_interleave=False, index_topk_freq=1, index_topk_pattern=None
    )
    return read_dsa(settings, (), {})


def _read_glm(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, indexer_rope_interleave=True)
    return read_dsa(settings, read_glm_sharing(settings), {"rope_pairs": "adjacent"})


def _write_glm(config: Any) -> dict[str, Any]:
    return write_dsa(config) | write_sharing(config) | {"indexer_rope_interleave": True}


def _read_hy(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, enable_ihc=True)
    layers, eps = range(settings["num_hidden_layers"]), settings["rms_norm_eps"]
    usual = ["full" if i == 0 or i % 4 == 1 else "shared" for i in layers]
    config = read_dsa(
        # Every head has keys of its own, whatever this says.
        {**settings, "num_key_value_heads": None, "first_k_dense_replace": 1},
        _kinds(settings.get("indexer_types") or usual, settings),
        {"rope_pairs": "adjacent", "rope_channels": "last", "norm_eps": eps},
        sink=True,
        output_gate=True,
    )
    limit = settings["swiglu_limit"]
    return dataclasses.replace(
        config,
        swiglu_limit=limit if limit > 0 else None,
        swiglu_limit_routed_only=True,
        hyper_connections=HyperConfig(
            streams=settings["hc_mult"],
            eps=settings["hc_eps"],
            mixing=False,
            write_scale=settings["hc_magnitude"],
        ),
    )


def _write_hy(config: Any) -> dict[str, Any]:
    hyper = config.hyper_connections or HyperConfig()
    return {
        **write_dsa(config),
        **write_sharing(config),
        "swiglu_limit": float(config.swiglu_limit or DEFAULT_LIMIT),
        "hc_mult": hyper.streams,
        "hc_eps": hyper.eps,
        "hc_magnitude": float(hyper.write_scale),
    }


def _hy_connection(ours: str, part: str, in_memory: str) -> common.Names:
    """As published, as transformers saves it, and as transformers holds it."""
    layer = f"hc_{part}_layer"
    return gate_tensors(ours, f"{layer}.hc_pre.hc_", f"hc_pre.{layer}.hc_", in_memory)


def _either(module: str, *names: str) -> list[Source]:
    return [Source(f"{module}.{name}.weight") for name in names]


_HY_HEAD = "model.hc_head.hc_head_", "model.hc_pre.hc_head.hc_head_", "model.hc_head.hc_"
DEFAULT_LIMIT = 10.0
DSA_TENSORS: common.Names = {
    **DEEPSEEK_TENSORS,
    "attention.indexer.query.kernel": Source("self_attn.indexer.wq_b.weight"),
    "attention.indexer.key.kernel": Source("self_attn.indexer.wk.weight"),
    "attention.indexer.key_norm.gain": as_is("self_attn.indexer.k_norm.weight"),
    "attention.indexer.key_norm.bias": as_is("self_attn.indexer.k_norm.bias"),
    "attention.indexer.weights.kernel": Source("self_attn.indexer.weights_proj.weight"),
}
GLM_DEFAULTS = {
    **DEEPSEEK_V3.defaults,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
}
DEEPSEEK_V32 = common.Family(
    architecture="DeepseekV32ForCausalLM",
    read=_read_v32,
    write=write_dsa,
    defaults={**GLM_DEFAULTS, **DEEPSEEK_V3.defaults, "rms_norm_eps": 1e-6, "index_n_heads": 64},
    attention=SparseLatentAttentionConfig,
    block_tensors=DSA_TENSORS,
)
GLM_MOE_DSA = common.Family(
    architecture="GlmMoeDsaForCausalLM",
    read=_read_glm,
    write=_write_glm,
    defaults=GLM_DEFAULTS | {"q_lora_rank": 2048},
    attention=SparseLatentAttentionConfig,
    block_tensors=DSA_TENSORS,
)
HY_V4 = common.Family(
    architecture="HYV4ForCausalLM",
    read=_read_hy,
    write=_write_hy,
    defaults={
        **GLM_DEFAULTS,
        "routed_scaling_factor": 2.827,
        "index_n_heads": 16,
        "swiglu_limit": DEFAULT_LIMIT,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_magnitude": 2.0,
    },
    attention=SparseLatentAttentionConfig,
    model_tensors={**common.MODEL_TENSORS, **gate_tensors("readout.collapse", *_HY_HEAD)},
    block_tensors={
        **DSA_TENSORS,
        **{f"ffn.experts.{m}": fused for m, fused in common.FUSED_EXPERTS.items()},
        **_hy_connection("attention_connection", "attn", "attn_hc."),
        **_hy_connection("ffn_connection", "mlp", "ffn_hc."),
        "attention.sink": [as_is(f"self_attn.{x}") for x in ("learnable_sink_param", "sinks")],
        "attention.gate.kernel": _either("self_attn", "linear_gate", "gate_proj"),
        "ffn.gate.kernel": _either("mlp", "gate_proj", "linear_gate"),
        "ffn.shared.gate.kernel": _either("mlp.shared_experts", "gate_proj", "linear_gate"),
    },
)
