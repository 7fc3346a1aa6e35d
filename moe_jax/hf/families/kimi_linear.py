"""Kimi Linear: DeepSeek-V3 without RoPE, and with KDA in three layers of four."""

import dataclasses
from typing import Any

from moe_jax.hf.families import common, deepseek
from moe_jax.hf.families.recurrent import fused_convolutions, read_hybrid, write_hybrid
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention import LatentAttentionConfig
from moe_jax.layers.recurrent import KDAConfig
from moe_jax.models.config import LayerSpec, ModelConfig

_DEEPSEEK_KEYS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_renormalize": "norm_topk_prob",
}
KDA_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
"""In `linear_attn_config`, and as transformers spells them outside it."""


def _layer_types(settings: common.Settings, kda: common.Settings) -> list[Any]:
    layers = range(settings["num_hidden_layers"])
    if not {"kda_layers", "full_attn_layers"} <= kda.keys():
        return ["linear_attention" if i % 4 or not i else "full_attention" for i in layers]
    types = dict.fromkeys(kda["full_attn_layers"], "full_attention")
    types |= dict.fromkeys(kda["kda_layers"], "linear_attention")
    return [types.get(layer + 1) for layer in layers]


def _read(settings: common.Settings) -> ModelConfig:
    kda: Any = settings.get("linear_attn_config") or {}
    # Later Kimi models keep this model_type, and add these.
    common.require_settings(kda, gate_lower_bound=None, use_full_rank_gate=False)
    common.require_settings(
        settings,
        mla_use_nope=True,
        moe_router_activation_func="sigmoid",
        mla_use_output_gate=False,
        **dict.fromkeys(("attn_res_block_size", "routed_expert_hidden_size", "dsa_config")),
    )
    renamed = {name: settings[key] for key, name in _DEEPSEEK_KEYS.items() if key in settings}
    experts = {"n_routed_experts": settings["num_local_experts"]}
    config: Any = deepseek.DEEPSEEK_V3.read({**settings, **experts, **renamed})
    heads, dim, width = (kda.get(key, settings[outer]) for key, outer in KDA_KEYS.items())
    return dataclasses.replace(
        config,
        **common.read_dense_layers(settings, first=settings["first_k_dense_replace"]),
        **read_hybrid(
            settings.get("layer_types") or _layer_types(settings, kda),
            settings,
            dataclasses.replace(config.attention, rope=None),
            KDAConfig(num_heads=heads, key_dim=dim, value_dim=dim, conv_width=width),
        ),
    )


def _write(config: Any) -> dict[str, Any]:
    settings = deepseek.DEEPSEEK_V3.write(config)
    settings["num_experts_per_tok"], types = config.router.top_k, write_hybrid(config)
    settings |= {key: settings.pop(name) for key, name in _DEEPSEEK_KEYS.items()}
    kda: dict[str, Any] = {
        key: [layer for layer, own in enumerate(types, 1) if own == kind]
        for key, kind in (
            ("kda_layers", "linear_attention"),
            ("full_attn_layers", "full_attention"),
        )
    }
    if recurrent := config.recurrent:
        sizes = recurrent.num_heads, recurrent.key_dim, recurrent.conv_width
        kda |= zip(KDA_KEYS, sizes, strict=True)
    own = {"linear_attn_config": kda, "mla_use_nope": True}
    return settings | own | common.write_dense_layers(config)


def kda_tensors(rate_axes: tuple[int, ...] = ()) -> common.Names:
    """`rate_axes` are the axes of length 1 that A_log is stored with."""

    def of_decay(name: str, **options: Any) -> list[Source]:
        return [Source(f"self_attn.{inner}{name}", **options) for inner in ("", "forget_gate.")]

    fused = fused_convolutions("self_attn.conv1d", query=1, key=1, value=1)
    return {
        **common.linear_tensors(query="q_proj", key="k_proj", value="v_proj", output="o_proj"),
        **common.linear_tensors(beta="b_proj", gate_down="g_a_proj", gate_up="g_b_proj"),
        **{
            (name := f"attention.{stream}_conv.taps"): [
                Source(f"self_attn.{stream[0]}_conv1d.weight", unit_axes=(1,)),
                fused[name],
            ]
            for stream in ("query", "key", "value")
        },
        "attention.step_down.kernel": of_decay("f_a_proj.weight"),
        "attention.step_up.kernel": of_decay("f_b_proj.weight"),
        "attention.decay.step_bias": of_decay("dt_bias", layout="same"),
        "attention.decay.log_rate": of_decay("A_log", layout="same", unit_axes=rate_axes),
        "attention.norm.gain": as_is("self_attn.o_norm.weight"),
    }


def _tensors(spec: LayerSpec) -> common.Names:
    tensors: dict[str, Any] = dict(deepseek.DEEPSEEK_TENSORS)
    for name, found in tensors.items():
        if name.startswith("ffn."):
            usual = found if isinstance(found, list) else [found]
            own = dataclasses.replace(usual[0], name=_as_published(usual[0].name))
            # transformers saves dense MLPs under the experts' name too.
            tensors[name] = [own, *usual] if spec.router else [*usual, own]
    if isinstance(spec.attention, KDAConfig):
        tensors |= kda_tensors((0, 1, 3))
    return tensors


def _as_published(name: str) -> str:
    for matrix, number in (("gate", 1), ("down", 2), ("up", 3)):
        name = name.replace(f"{{expert}}.{matrix}_proj", f"{{expert}}.w{number}")
    return name.replace("mlp.", "block_sparse_moe.")


KIMI_LINEAR = common.Family(
    architecture="KimiLinearForCausalLM",
    read=_read,
    write=_write,
    defaults={
        "q_lora_rank": None,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.446,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    attention=LatentAttentionConfig,
    block_tensors=_tensors,
)
