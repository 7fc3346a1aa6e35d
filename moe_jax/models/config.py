"""A decoder's architecture."""

import dataclasses
from typing import Any, NamedTuple

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.layers.attention import AnyAttention
from moe_jax.layers.residual import HyperConfig
from moe_jax.routing import RouterConfig


class LayerSpec(NamedTuple):
    """What may differ from layer to layer."""

    attention: Any
    router: RouterConfig | None
    """None in a dense layer."""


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
    attention_prefix: tuple[str, ...] = ()
    """The kinds of attention in the first layers: `attention.kind`, or one of its variants."""
    attention_cycle: tuple[str, ...] = ()
    """Those of the other layers, repeated. Empty: all are of `attention.kind`."""

    router: RouterConfig | None = None
    """None makes every layer dense."""
    d_expert: int | None = None
    shared_experts: int = 0
    d_shared: int | None = None
    shared_gate: bool = False
    moe_biases: bool = False
    hash_layers: int = 0
    """This many first layers route by token id."""
    dense_layers: tuple[int, ...] = ()
    """Layers with an MLP of width `d_dense` in place of experts."""
    d_dense: int | None = None
    swiglu_limit: float | None = None
    swiglu_alpha: float = 1.0
    swiglu_offset: float = 0.0

    hyper_connections: HyperConfig | None = None
    mtp: bool = False
    """Whether there is a block that predicts the token after the next."""
    mtp_loss: float = 0.3

    norm_eps: float = 1e-6
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        for name in ("attention_prefix", "attention_cycle", "dense_layers", "full_layers"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # Lists cannot be hashed.
        require_integers(self, "vocab_size", "d_model", "num_layers")
        if self.router is not None:
            require_integers(self, "d_expert")
        require_integers(self, "shared_experts", "hash_layers", at_least=0)
        require_numbers(self, "norm_eps", "embedding_scale", "residual_scale", "logit_scale")
        require_numbers(self, "swiglu_alpha")
        require_numbers(self, "mtp_loss", "swiglu_offset", zero=True)
        if self.swiglu_limit is not None:
            require_numbers(self, "swiglu_limit")
        if self.dense_layers or self.router is None:
            require_integers(self, "d_dense")
        for name in ("dense_layers", "full_layers"):
            require(
                all(0 <= layer < self.num_layers for layer in getattr(self, name)),
                f"{name} {getattr(self, name)} must lie in [0, {self.num_layers})",
            )
        require(
            not self.hash_layers or not self.router or self.router.width == self.router.top_k,
            "hash_layers need a router that gives each token top_k experts",
        )
        self.layer_specs()  # Each layer's own configs check themselves.

    @property
    def trains_mtp(self) -> bool:
        return self.mtp and self.mtp_loss > 0

    def layer_specs(self) -> tuple[LayerSpec, ...]:
        cycle = self.attention_cycle or (self.attention.kind,)
        kinds = (*self.attention_prefix, *cycle * self.num_layers)
        return tuple(
            LayerSpec(self._attention_of(layer, kinds[layer]), self._router_of(layer))
            for layer in range(self.num_layers)
        )

    def mtp_spec(self) -> LayerSpec:
        return LayerSpec(self.attention.for_mtp(), self.router)

    def _attention_of(self, layer: int, kind: str) -> Any:
        config: Any = (
            self.attention if kind == self.attention.kind else self.attention.variant(kind)
        )
        return config.variant("full") if layer in self.full_layers else config

    def _router_of(self, layer: int) -> RouterConfig | None:
        if self.router is None or layer in self.dense_layers:
            return None
        if layer < self.hash_layers:
            return dataclasses.replace(self.router, select="hash", bias_update=None)
        return self.router
