"""LG's K-EXAONE: sliding-window layers with RoPE between full ones without (NoPE)."""

import dataclasses
from typing import Any

from moe_jax.hf.families import common
from moe_jax.hf.families.attention import read_attention, write_attention
from moe_jax.hf.sources import as_is
from moe_jax.models.config import ModelConfig

_KEYS = {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"}
"""From DeepSeek's to LG's."""


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, attention_bias=False)
    types = settings.get("layer_types") or [
        "sliding_attention"
        if (layer + 1) % settings["sliding_window_pattern"]
        else "full_attention"
        for layer in range(settings["num_hidden_layers"])
    ]
    attention = read_attention(settings, qk_norm=True, window=settings["sliding_window"])
    full = dataclasses.replace(attention, window=None, rope=None) if attention.window else None
    moe = common.read_sigmoid_moe({**settings, **{k: settings[own] for k, own in _KEYS.items()}})
    return common.read_decoder(
        settings,
        attention=attention,
        full_attention=full,
        full_layers=common.read_full_layers(types, settings) if full else (),
        **moe | common.read_dense_layers(settings, first=settings["first_k_dense_replace"]),
    )


def _write(config: Any) -> dict[str, Any]:
    return {
        **write_attention(config.attention),
        **{_KEYS.get(key, key): value for key, value in common.write_deepseek_moe(config).items()},
        **common.write_dense_layers(config),
        "sliding_window": config.attention.window or 4096,
        "layer_types": common.write_layer_types(config),
    }


EXAONE_MOE = common.Family(
    architecture="ExaoneMoeForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
        "first_k_dense_replace": 1,
        "num_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    block_tensors={
        **common.ATTENTION_TENSORS,
        **common.FFN_TENSORS,
        "ffn.router.bias": [
            as_is(f"{module}.e_score_correction_bias") for module in ("mlp", "mlp.gate")
        ],
    },
)
