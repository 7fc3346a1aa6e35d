"""Linear attention and state-space layers, which keep a state of fixed size in place of keys."""

from moe_jax.layers.recurrent.gated_deltanet import GatedDeltaNet, GatedDeltaNetConfig
from moe_jax.layers.recurrent.kda import KDA, KDAConfig
from moe_jax.layers.recurrent.mamba2 import Mamba2, Mamba2Config

AnyRecurrent = GatedDeltaNetConfig | KDAConfig | Mamba2Config

__all__ = [
    "KDA",
    "AnyRecurrent",
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "KDAConfig",
    "Mamba2",
    "Mamba2Config",
]
