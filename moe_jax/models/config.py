"""A decoder's architecture."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.kernels.grouped_matmul import SwiGLU
from moe_jax.layers.attention import AnyAttention
from moe_jax.layers.attention.cross_layer import CrossLayerAttentionConfig
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.layers.engram import EngramConfig
from moe_jax.layers.layer import LayerConfig
from moe_jax.layers.norms import NORMS
from moe_jax.layers.recurrent import AnyRecurrent
from moe_jax.layers.residual import HyperConfig
from moe_jax.routing import RouterConfig


def squared_relu(x: Array) -> Array:
    return jax.nn.relu(x) ** 2


ACTIVATIONS = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu, "relu2": squared_relu}


@dataclasses.dataclass(frozen=True)
class NoAttention(LayerConfig):
    """Of a layer that is only experts or an MLP."""

    kind: Literal["none"] = "none"


class LayerSpec(NamedTuple):
    """What may differ from layer to layer."""

    attention: Any
    router: RouterConfig | None
    """None in a dense layer, and in one without a feed-forward part."""
    has_ffn: bool = True
    engram_layer: int | None = None
    """The layer's number if it has an n-gram table, since each hashes in its own way."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A `Decoder`'s architecture: `num_layers` of attention and experts on [batch, seq, d_model].

    `attention` is one of the library's configs, or a `LayerConfig` of your own.
    """

    vocab_size: int
    d_model: int
    num_layers: int

    attention: AnyAttention
    full_layers: tuple[int, ...] = ()
    """Layers of grouped-query attention that see past its `window`."""
    full_attention: AttentionConfig | None = None
    """The attention of `full_layers`, if it differs in more than the window."""
    recurrent: AnyRecurrent | None = None
    """The other kind of layer in a hybrid model, which takes the place of attention."""
    attention_prefix: tuple[str, ...] = ()
    """The kinds of attention in the first layers: `attention.kind` or one of its variants,
    `recurrent.kind`, or "none".
    """
    attention_cycle: tuple[str, ...] = ()
    """Those of the other layers, repeated. Empty: all are of `attention.kind`."""

    router: RouterConfig | None = None
    """None makes every layer dense."""
    d_expert: int | None = None
    d_latent: int | None = None
    """The routed experts work in a space of this width, between two projections."""
    shared_experts: int = 0
    d_shared: int | None = None
    shared_gate: bool = False
    moe_biases: bool = False
    hash_layers: int = 0
    """This many first layers route by token id."""
    dense_layers: tuple[int, ...] = ()
    """Layers with an MLP of width `d_dense` in place of experts."""
    d_dense: int | None = None
    layers_without_ffn: tuple[int, ...] = ()
    """Layers with neither experts nor an MLP."""
    gated: bool = True
    """Whether experts and MLPs have a gate matrix beside `up`."""
    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    swiglu_limit: float | None = None
    swiglu_limit_routed_only: bool = False
    """Whether shared experts and dense MLPs go without that limit."""
    swiglu_alpha: float = 1.0
    swiglu_offset: float = 0.0

    block: Literal["pre_norm", "sandwich", "shortcut", "single_pass"] = "pre_norm"
    """How a layer is wired: as usual, or as in Gemma 4, LongCat-Flash or DeepSeek-V4.1."""
    hyper_connections: HyperConfig | None = None
    engram: EngramConfig | None = None
    mtp: bool = False
    """Whether there is a block that predicts the token after the next."""
    mtp_loss: float = 0.3

    norm: Literal["rms", "zero_centered", "layer"] = "rms"
    """Before each sublayer and the head: RMSNorm, one that scales by 1 + gain, or LayerNorm."""
    norm_eps: float = 1e-6
    tie_embeddings: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    """The logits become `softcap * tanh(logits / softcap)`."""

    def __post_init__(self) -> None:
        layer_lists = "dense_layers", "full_layers", "layers_without_ffn"
        for name in ("attention_prefix", "attention_cycle", *layer_lists):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # Lists cannot be hashed.
        require_integers(self, "vocab_size", "d_model", "num_layers")
        if self.router is not None:
            require_integers(self, "d_expert")
        require_integers(self, "shared_experts", "hash_layers", at_least=0)
        require_numbers(self, "norm_eps", "embedding_scale", "residual_scale", "logit_scale")
        require_numbers(self, "swiglu_alpha")
        require_numbers(self, "mtp_loss", "swiglu_offset", zero=True)
        limits = "swiglu_limit", "logit_softcap"
        require_numbers(self, *(name for name in limits if getattr(self, name) is not None))
        require_choice("block", self.block, ("pre_norm", "sandwich", "shortcut", "single_pass"))
        self._check_single_pass()
        has_half_layers = (
            "none" in self.attention_prefix + self.attention_cycle or self.layers_without_ffn
        )
        require(
            self.block in ("pre_norm", "single_pass")
            or not (self.hyper_connections or self.residual_scale != 1 or has_half_layers),
            f"block={self.block!r} takes no hyper_connections, no residual_scale, "
            "and no layer without attention or ffn",
        )
        require(
            self.full_attention is None or self.full_attention.kind == "grouped",
            "full_attention must be grouped-query attention, an AttentionConfig",
        )
        require_choice("norm", self.norm, NORMS)
        require_choice("activation", self.activation, ACTIVATIONS)
        require(
            self._is_swiglu
            or SwiGLU(self.swiglu_limit, self.swiglu_alpha, self.swiglu_offset) == SwiGLU(),
            "swiglu_limit, swiglu_alpha and swiglu_offset need gated=True and activation='silu'",
        )
        for name in layer_lists:
            require(
                all(0 <= layer < self.num_layers for layer in getattr(self, name)),
                f"{name} {getattr(self, name)} must lie in [0, {self.num_layers})",
            )
        require(
            not self.hash_layers or not self.router or self.router.width == self.router.top_k,
            "hash_layers need a router that gives each token top_k experts",
        )
        for layer, spec in enumerate(self.layer_specs()):  # Their own configs check themselves.
            require(
                spec.has_ffn or spec.attention != NoAttention(),
                f"layer {layer} is empty: its attention is 'none', and it is in layers_without_ffn",
            )
            if self.has_mlp(spec):
                require_integers(self, "d_dense")

    def _check_single_pass(self) -> None:
        is_v41 = self.block == "single_pass"
        require(
            is_v41 == isinstance(self.attention, CrossLayerAttentionConfig)
            and (self.hyper_connections if is_v41 else not self.engram),
            "block='single_pass', attention of kind 'cross_layer' and hyper_connections "
            "need each other, and engram needs them",
        )
        others = "attention_prefix", "attention_cycle", "full_layers", "layers_without_ffn", "mtp"
        if isinstance(self.attention, CrossLayerAttentionConfig):
            for name in others:
                require(not getattr(self, name), f"block='single_pass' takes no {name}")
            require(self.residual_scale == 1, "block='single_pass' takes no residual_scale")
            require(
                len(self.attention.ratios) == self.num_layers,
                f"attention.ratios must have one entry for each of the {self.num_layers} layers",
            )
        if self.engram:
            object.__setattr__(self, "engram", self.engram.within(self.num_layers, self.vocab_size))

    def activation_function(self, *, routed: bool) -> Any:
        """Of the routed experts, or else of shared experts and dense MLPs."""
        if not self._is_swiglu:
            return ACTIVATIONS[self.activation]
        limit = self.swiglu_limit if routed or not self.swiglu_limit_routed_only else None
        return SwiGLU(limit, self.swiglu_alpha, self.swiglu_offset)

    @property
    def _is_swiglu(self) -> bool:
        return self.gated and self.activation == "silu"

    def has_mlp(self, spec: LayerSpec) -> bool:
        """Whether that layer has a dense MLP of width `d_dense`."""
        return spec.has_ffn and (spec.router is None or self.block in ("sandwich", "shortcut"))

    @property
    def attentions_per_layer(self) -> int:
        return 2 if self.block == "shortcut" else 1

    @property
    def trains_mtp(self) -> bool:
        return self.mtp and self.mtp_loss > 0

    def layer_specs(self) -> tuple[LayerSpec, ...]:
        cycle = self.attention_cycle or (self.attention.kind,)
        kinds = (*self.attention_prefix, *cycle * self.num_layers)
        return tuple(
            LayerSpec(
                self._attention_of(layer, kinds[layer]),
                self._router_of(layer),
                layer not in self.layers_without_ffn,
                layer if self.engram and layer in self.engram.layers else None,
            )
            for layer in range(self.num_layers)
        )

    def mtp_spec(self) -> LayerSpec:
        return LayerSpec(self.attention.for_mtp(), self.router)

    def _attention_of(self, layer: int, kind: str) -> Any:
        for other in (NoAttention(), self.recurrent):
            if other and other.kind == kind:
                return other
        if self.full_attention and layer in self.full_layers:
            return self.full_attention
        config: Any = (
            self.attention if kind == self.attention.kind else self.attention.variant(kind)
        )
        return config.variant("full") if layer in self.full_layers else config.at_layer(layer)

    def _router_of(self, layer: int) -> RouterConfig | None:
        if self.router is None or layer in self.dense_layers + self.layers_without_ffn:
            return None
        if layer < self.hash_layers:
            return dataclasses.replace(self.router, select="hash", bias_update=None)
        return self.router
