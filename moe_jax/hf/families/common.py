"""What a family is, and the settings and tensor names that most families share."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from moe_jax.errors import InputError, require, require_choice
from moe_jax.hf.multimodal import find_prefix, with_prefix
from moe_jax.hf.sources import FIRST_HALF, SECOND_HALF, Source, as_is
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.models.config import LayerSpec, ModelConfig
from moe_jax.routing import Groups, RouterConfig

Settings = Mapping[str, Any]
"""The content of config.json."""

Names = Mapping[str, Source | list[Source]]
"""From the decoder's name for an array to its source, or to several spellings of it, of which
the first is the publisher's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    read: Callable[[Settings], ModelConfig]
    write: Callable[[Any], dict[str, Any]]
    """The nearest settings to a config. Reading them back shows whether it fits."""
    defaults: Settings = dataclasses.field(default_factory=dict)
    """transformers' values for absent keys, where they are not the usual ones."""
    attention: type = AttentionConfig
    """The config whose fields `write` reads."""
    has_experts: bool | None = True
    """None if the family has both dense and MoE models."""
    model_tensors: Names = dataclasses.field(default_factory=lambda: MODEL_TENSORS)
    block_tensors: Names | Callable[[LayerSpec], Names]
    """Relative to a block. A function, if they depend on the block's kind or sizes."""
    block_prefixes: tuple[str, ...] = ("model.layers.{layer}.",)
    mtp_prefix: str | None = None
    servers_tie_head: bool = False
    """Whether every server takes a tied head from the embedding. If not, it is stored twice."""

    def config(self, settings: Settings, mtp: bool = False) -> ModelConfig:
        config = self.read({**self.defaults, **settings})
        return dataclasses.replace(config, mtp=mtp and self.mtp_prefix is not None)

    def has_mtp(self, settings: Settings, stored: Collection[str] | None) -> bool:
        """transformers drops the MTP block when it saves, so any `stored` names decide."""
        if self.mtp_prefix is None or settings.get("dspark_block_size"):  # DSpark has its names.
            return False
        if stored is None:
            return bool(settings.get("num_nextn_predict_layers"))
        start = with_prefix(self.mtp_prefix, find_prefix(stored))
        return any(name.startswith(start) for name in stored)

    def sources(self, config: ModelConfig, prefix: str = "") -> Callable[[str], list[Source]]:
        """From the decoder's name for an array to its spellings, in a checkpoint with `prefix`."""
        specs = config.layer_specs()

        @functools.cache
        def of_block(spec: LayerSpec) -> Names:
            return self.block_tensors(spec) if callable(self.block_tensors) else self.block_tensors

        def of_array(name: str) -> list[Source]:
            names, key, starts = self.model_tensors, name, [""]
            if name.startswith("layers."):
                _, layer, key = name.split(".", 2)
                names = of_block(specs[int(layer)])
                starts = [start.format(layer=layer) for start in self.block_prefixes]
            elif name.startswith("mtp.block.") and self.mtp_prefix:
                names, key = of_block(config.mtp_spec()), name.removeprefix("mtp.block.")
                starts = [self.mtp_prefix]
            require(key in names, f"the config asks for {name}, which this family does not store")
            return [
                dataclasses.replace(source, name=with_prefix(start + source.name, prefix))
                for start in starts
                for source in _spellings(names[key])
            ]

        return of_array

    def roots(self) -> list[str]:
        """The name of each of the model's tensors starts with one of these."""
        own = (x.name for found in self.model_tensors.values() for x in _spellings(found))
        blocks = (start.partition("{")[0] for start in self.block_prefixes)
        return [*(name.removesuffix("weight") for name in own), *blocks]


def _spellings(found: Source | list[Source]) -> list[Source]:
    return found if isinstance(found, list) else [found]


def require_settings(settings: Settings, **only: Any) -> None:
    """Refuses other values of keys that would change the result."""
    for key, supported in only.items():
        if settings.get(key) not in (None, supported):
            raise InputError(f"{key}={settings[key]!r} is not supported, only {supported!r}")


def read_decoder(settings: Settings, **particulars: Any) -> ModelConfig:
    require_settings(
        settings,
        hidden_act="silu",
        attention_dropout=0.0,
        mlp_bias=False,
        router_jitter_noise=0.0,
        moe_layer_freq=1,
        is_causal=True,
        per_layer_config=None,
        dual_chunk_attention_config=None,
    )
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        d_model=settings["hidden_size"],
        num_layers=settings["num_hidden_layers"],
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tie_embeddings=settings.get("tie_word_embeddings", False),
        **particulars,
    )


def write_decoder(config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.attention.num_heads,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "hidden_act": "silu",
    } | ({"num_experts_per_tok": config.router.top_k} if config.router else {})


def read_router(settings: Settings, *count_keys: str, **particulars: Any) -> RouterConfig:
    """transformers adds its loss only with `output_router_logits`, and without 1/top_k."""
    top_k = settings["num_experts_per_tok"]
    if settings.get("output_router_logits"):
        coefficient = settings.get("router_aux_loss_coef", 0.001) * top_k
        particulars |= {"expert_loss": coefficient, "loss_scope": "all_layers"}
    key = next((key for key in count_keys if settings.get(key)), count_keys[0])
    return RouterConfig(settings[key], top_k, **particulars)


def read_deepseek_moe(settings: Settings, *, rated_by: int, **router: Any) -> dict[str, Any]:
    """Dense first layers, shared experts and groups; transformers gives them no balance loss."""
    count, keep = settings.get("n_group") or 1, settings.get("topk_group") or 1
    layers = min(settings.get("first_k_dense_replace") or 0, settings["num_hidden_layers"])
    return {
        "router": RouterConfig(
            settings["n_routed_experts"],
            settings["num_experts_per_tok"],
            groups=None if keep == count else Groups(count, keep, rated_by),
            scale=settings.get("routed_scaling_factor", 1.0),
            **router,
        ),
        "d_expert": settings["moe_intermediate_size"],
        "shared_experts": settings["n_shared_experts"] or 0,
        "dense_layers": tuple(range(layers)),
        "d_dense": settings.get("intermediate_size"),
    }


def read_sigmoid_moe(settings: Settings) -> dict[str, Any]:
    """DeepSeek-V3's router, which many families have taken over: sigmoid scores and a bias."""
    normalize = bool(settings["norm_topk_prob"])
    return read_deepseek_moe(
        settings, rated_by=2, score="sigmoid", bias_update="sign", normalize=normalize
    )


def shared_width(config: ModelConfig) -> int:
    """Several shared experts are one wider expert."""
    return config.shared_experts * (config.d_shared or config.d_expert or 0)


def write_deepseek_moe(config: Any) -> dict[str, Any]:
    router, groups = config.router, config.router.groups
    return {
        "n_routed_experts": router.num_experts,
        "n_group": groups.count if groups else 1,
        "topk_group": groups.keep if groups else 1,
        "routed_scaling_factor": float(router.scale),
        "norm_topk_prob": router.normalize,
        "moe_intermediate_size": config.d_expert,
        # transformers always builds a shared expert.
        "n_shared_experts": max(shared_width(config) // config.d_expert, 1),
        "first_k_dense_replace": len(config.dense_layers),
        "intermediate_size": config.d_dense or config.d_expert,
    }


def read_dense_layers(settings: Settings, *, first: int) -> dict[str, Any]:
    """By `mlp_layer_types`. Without that key, so many `first` layers are dense."""
    layers = range(settings["num_hidden_layers"])
    types = settings.get("mlp_layer_types") or ["dense" if i < first else "sparse" for i in layers]
    require(len(types) >= len(layers), f"mlp_layer_types must name all {len(layers)} layers")
    for kind in types:
        require_choice("each of mlp_layer_types", kind, ("dense", "sparse"))
    return {"dense_layers": tuple(layer for layer in layers if types[layer] == "dense")}


def write_dense_layers(config: ModelConfig) -> dict[str, Any]:
    return {"mlp_layer_types": ["sparse" if x.router else "dense" for x in config.layer_specs()]}


def read_full_layers(types: list[str], settings: Settings) -> tuple[int, ...]:
    layers = settings["num_hidden_layers"]
    require(len(types) == layers, f"layer_types must name each of the {layers} layers")
    for kind in types:
        require_choice("each of layer_types", kind, ("full_attention", "sliding_attention"))
    return tuple(layer for layer, kind in enumerate(types) if kind == "full_attention")


def write_layer_types(config: Any) -> list[str]:
    windows = (getattr(spec.attention, "window", None) for spec in config.layer_specs())
    return ["sliding_attention" if window else "full_attention" for window in windows]


def mlp_tensors(ours: str, theirs: str) -> dict[str, Source]:
    return {
        f"{ours}.{m}.kernel": Source(f"{theirs}.{m}_proj.weight") for m in ("gate", "up", "down")
    }


def linear_tensors(**names: str) -> Names:
    """Attention's projections, by our name and theirs."""
    return {
        f"attention.{ours}.{array}": source
        for ours, theirs in names.items()
        for array, source in (
            ("kernel", Source(f"self_attn.{theirs}.weight")),
            ("bias", as_is(f"self_attn.{theirs}.bias")),
        )
    }


MODEL_TENSORS: Names = {
    "embedding": as_is("model.embed_tokens.weight"),
    "readout.norm.gain": as_is("model.norm.weight"),
    "head": as_is("lm_head.weight"),
}
ATTENTION_TENSORS: Names = {
    "attention_norm.gain": as_is("input_layernorm.weight"),
    "ffn_norm.gain": as_is("post_attention_layernorm.weight"),
    "attention.query_norm.gain": as_is("self_attn.q_norm.weight"),
    "attention.key_norm.gain": as_is("self_attn.k_norm.weight"),
    **linear_tensors(query="q_proj", key="k_proj", value="v_proj", output="o_proj"),
}
FUSED_EXPERTS = {
    "gate": Source("mlp.experts.gate_up_proj", part=FIRST_HALF),
    "up": Source("mlp.experts.gate_up_proj", part=SECOND_HALF),
    "down": Source("mlp.experts.down_proj"),
}
FFN_TENSORS: Names = {
    "ffn.router.kernel": Source("mlp.gate.weight"),
    "ffn.router.bias": as_is("mlp.gate.e_score_correction_bias"),
    **{
        f"ffn.experts.{m}": [Source(f"mlp.experts.{{expert}}.{m}_proj.weight"), fused]
        for m, fused in FUSED_EXPERTS.items()
    },
    **mlp_tensors("ffn.shared", "mlp.shared_experts"),
    **mlp_tensors("ffn", "mlp"),
}
