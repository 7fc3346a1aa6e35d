"""A decoder's architecture."""

import dataclasses
from typing import NamedTuple

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.layers.attention import AttentionConfig
from moe_jax.layers.compressed.config import CompressedAttentionConfig, Kind
from moe_jax.layers.residual import HyperConfig
from moe_jax.routing import RouterConfig


class LayerSpec(NamedTuple):
    """What may differ from layer to layer."""

    attention: AttentionConfig | CompressedAttentionConfig
    router: RouterConfig | None
    """None in a dense layer."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    d_model: int
    num_layers: int

    attention: AttentionConfig | CompressedAttentionConfig
    attention_prefix: tuple[Kind, ...] = ()
    """The kinds of compressed attention in the first layers."""
    attention_cycle: tuple[Kind, ...] = ()
    """Those of the other layers, repeated. Empty: all are of `attention.kind`."""

    router: RouterConfig
    d_expert: int
    shared_experts: int = 0
    hash_layers: int = 0
    """This many first layers route by token id."""
    dense_layers: tuple[int, ...] = ()
    """Layers with an MLP of width `d_dense` in place of experts."""
    d_dense: int | None = None
    swiglu_limit: float | None = None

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
        for name in ("attention_prefix", "attention_cycle", "dense_layers"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # Lists cannot be hashed.
        require_integers(self, "vocab_size", "d_model", "num_layers", "d_expert")
        require_integers(self, "shared_experts", "hash_layers", at_least=0)
        require_numbers(self, "norm_eps", "embedding_scale", "residual_scale", "logit_scale")
        require_numbers(self, "mtp_loss", zero=True)
        if self.swiglu_limit is not None:
            require_numbers(self, "swiglu_limit")
        if self.dense_layers:
            require_integers(self, "d_dense")
        require(
            all(0 <= layer < self.num_layers for layer in self.dense_layers),
            f"dense_layers {self.dense_layers} must lie in [0, {self.num_layers})",
        )
        require(
            self.is_compressed or not (self.attention_prefix or self.attention_cycle),
            "attention_prefix and attention_cycle need a compressed attention.kind",
        )
        self.layer_specs()  # Each layer's own configs check themselves.

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.attention, CompressedAttentionConfig)

    @property
    def trains_mtp(self) -> bool:
        return self.mtp and self.mtp_loss > 0

    def layer_specs(self) -> tuple[LayerSpec, ...]:
        cycle = self.attention_cycle or (self.attention.kind,)
        kinds = (*self.attention_prefix, *cycle * self.num_layers)
        return tuple(
            LayerSpec(self._attention_of(kinds[layer]), self._router_of(layer))
            for layer in range(self.num_layers)
        )

    def mtp_spec(self) -> LayerSpec:
        return LayerSpec(self._attention_of("window"), self.router)

    def _attention_of(self, kind: str) -> AttentionConfig | CompressedAttentionConfig:
        if isinstance(self.attention, AttentionConfig):
            return self.attention
        return dataclasses.replace(self.attention, kind=kind)  # type: ignore[arg-type]

    def _router_of(self, layer: int) -> RouterConfig | None:
        if layer in self.dense_layers:
            return None
        if layer < self.hash_layers:
            return dataclasses.replace(self.router, select="hash", bias_update=None)
        return self.router
