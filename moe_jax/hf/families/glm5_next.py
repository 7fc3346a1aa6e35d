"""GLM-5.3-Flash: KDA in three layers of four, DSA over pools of tokens in the fourth, and mHC."""

import dataclasses
from typing import Any

from moe_jax.errors import require, require_choice
from moe_jax.hf.families import common, dsa
from moe_jax.hf.families.deepseek_v4 import gate_tensors
from moe_jax.hf.families.kimi_linear import KDA_KEYS, kda_tensors
from moe_jax.hf.families.recurrent import write_hybrid
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention.dsa import SparseLatentAttentionConfig
from moe_jax.layers.recurrent import KDAConfig
from moe_jax.layers.residual import HyperConfig
from moe_jax.models.config import LayerSpec, ModelConfig

_KDA, _DSA = "linear_attention", "indexed_attention"
_OLDER_NAMES = "deepseek_sparse_attention", "full_attention"
_KDA_KEYS = {**KDA_KEYS, "gate_lower_bound": "linear_lower_bound"}
"""In `linear_attn_config`, and as transformers spells them outside it."""


def _read_kda(settings: common.Settings) -> KDAConfig:
    own = settings.get("linear_attn_config")
    found: Any = [(own or {}).get(key, settings[outer]) for key, outer in _KDA_KEYS.items()]
    heads, dim, width, bound = found
    if bound is None and own is not None and own.get("safe_gate", True):
        bound = -5.0
    limit = None if bound is None else -bound
    return KDAConfig(
        num_heads=heads, key_dim=dim, value_dim=dim, conv_width=width, decay_limit=limit
    )


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(
        settings,
        qk_rope_head_dim=0,
        index_kpool_always_select_tail=True,
        index_kpool_compress=True,
        mhc=True,
    )
    layers, recurrent = settings["num_hidden_layers"], _read_kda(settings)
    types = settings.get("layer_types") or [_DSA if i % 4 == 3 else _KDA for i in range(layers)]
    require(len(types) == layers, f"layer_types must name each of the {layers} layers")
    for kind in types:
        require_choice("each of layer_types", kind, (_KDA, _DSA, *_OLDER_NAMES))
    pairs = zip(types, dsa.read_glm_sharing(settings), strict=True)
    config = dsa.read_dsa(
        {**settings, "first_k_dense_replace": 3, "rope_scaling": None, "rope_parameters": None},
        (),
        {"pool": settings["index_kpool"]},
        rope=None,
        latent_eps=settings["rms_norm_eps"],
    )
    return dataclasses.replace(
        config,
        recurrent=recurrent,
        attention_prefix=tuple(recurrent.kind if x == _KDA else kind for x, kind in pairs),
        swiglu_limit=settings["swiglu_limit"],
        hyper_connections=HyperConfig(
            streams=settings["hc_mult"],
            sinkhorn_iterations=settings["hc_sinkhorn_iters"],
            eps=settings["hc_eps"],
            head="mean",
        ),
    )


def _write(config: Any) -> dict[str, Any]:
    attention, hyper = config.attention, config.hyper_connections or HyperConfig()
    settings = dsa.write_dsa(config)
    if isinstance(kda := config.recurrent, KDAConfig):
        bound = kda.decay_limit and -float(kda.decay_limit)
        sizes = kda.num_heads, kda.key_dim, kda.conv_width, bound
        settings |= zip(_KDA_KEYS.values(), sizes, strict=True)
    return {
        **settings,
        **dsa.write_sharing(config),
        "layer_types": write_hybrid(config, _DSA),
        "index_kpool": attention.indexer.pool,
        "swiglu_limit": float(config.swiglu_limit or dsa.DEFAULT_LIMIT),
        "hc_mult": hyper.streams,
        "hc_sinkhorn_iters": hyper.sinkhorn_iterations,
        "hc_eps": hyper.eps,
    }


def _tensors(spec: LayerSpec) -> common.Names:
    return {
        **dsa.DSA_TENSORS,
        **gate_tensors("attention_connection", "hc_attn_", "attn_hc."),
        **gate_tensors("ffn_connection", "hc_ffn_", "ffn_hc."),
        "attention.indexer.gate.kernel": Source("self_attn.indexer.index_kpool_compress_gate"),
        "attention.indexer.phase_bias": as_is("self_attn.indexer.index_kpool_compress_ape"),
        **(kda_tensors() if isinstance(spec.attention, KDAConfig) else {}),
    }


GLM5_NEXT = common.Family(
    architecture="Glm5NextTextModel",
    read=_read,
    write=_write,
    defaults={
        **dsa.GLM_DEFAULTS,
        "qk_rope_head_dim": 0,
        "index_kpool": 16,
        "swiglu_limit": dsa.DEFAULT_LIMIT,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    },
    attention=SparseLatentAttentionConfig,
    block_tensors=_tensors,
)
