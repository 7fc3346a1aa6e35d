"""What the hybrid families share: which layers are recurrent, and those layers' tensors."""

from collections.abc import Sequence
from typing import Any

from moe_jax.errors import require, require_choice
from moe_jax.hf.families.common import Names, Settings
from moe_jax.hf.sources import Part, Source, as_is
from moe_jax.layers.layer import LayerConfig
from moe_jax.layers.recurrent import Mamba2Config
from moe_jax.layers.recurrent.base import RecurrentConfig
from moe_jax.models.config import ModelConfig

NO_LIMIT = 1e30
"""A time step that stands for infinity, which JSON lacks."""
IS_RECURRENT = {
    "linear_attention": True,
    "full_attention": False,
    "mamba": True,
    "attention": False,
}


def read_hybrid(
    types: Sequence[str], settings: Settings, attention: LayerConfig, recurrent: RecurrentConfig
) -> dict[str, Any]:
    """The fields of a `ModelConfig` whose layers have these `layer_types`."""
    layers = settings["num_hidden_layers"]
    require(len(types) == layers, f"layer_types must name each of the {layers} layers")
    for kind in types:
        require_choice("each of layer_types", kind, IS_RECURRENT)
    kinds = tuple((recurrent if IS_RECURRENT[kind] else attention).kind for kind in types)
    return {"attention": attention, "recurrent": recurrent, "attention_cycle": kinds}


def write_hybrid(
    config: ModelConfig, full: str = "full_attention", recurrent: str = "linear_attention"
) -> list[str]:
    specs = config.layer_specs()
    return [recurrent if isinstance(x.attention, RecurrentConfig) else full for x in specs]


def fused_linears(name: str, groups: int = 1, **widths: int) -> Names:
    """The projections that one of theirs holds, in this order, once for each of `groups`."""
    tensors = {}
    for i, ours in enumerate(widths):
        part = Part(i, tuple(widths.values()), groups)
        tensors[f"attention.{ours}.kernel"] = Source(f"{name}.weight", part=part)
        tensors[f"attention.{ours}.bias"] = Source(f"{name}.bias", "same", part)
    return tensors


def fused_convolutions(name: str, **widths: int) -> dict[str, Source]:
    tensors = {}
    for i, stream in enumerate(widths):
        ours, part = f"attention.{stream}_conv", Part(i, tuple(widths.values()))
        tensors[f"{ours}.taps"] = Source(f"{name}.weight", part=part, unit_axes=(1,))
        tensors[f"{ours}.bias"] = Source(f"{name}.bias", "same", part)
    return tensors


def decay_and_output_tensors(module: str) -> Names:
    """As Mamba names them, and Qwen after it."""
    return {
        "attention.decay.log_rate": as_is(f"{module}.A_log"),
        "attention.decay.step_bias": as_is(f"{module}.dt_bias"),
        "attention.norm.gain": as_is(f"{module}.norm.weight"),
        **fused_linears(f"{module}.out_proj", output=1),
    }


def mamba2_tensors(module: str, config: Mamba2Config) -> Names:
    query, key, value = config.widths
    streams = {"value": value, "key": key, "query": query}
    return {
        **fused_linears(f"{module}.in_proj", 1, gate=value, **streams, step=config.num_heads),
        **fused_convolutions(f"{module}.conv1d", **streams),
        **decay_and_output_tensors(module),
        "attention.skip": as_is(f"{module}.D"),
    }


def read_step_limits(limits: Any) -> dict[str, Any]:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in limits or (0, "inf"))
    return {"min_step": low, "max_step": None if high >= NO_LIMIT else high}


def write_step_limits(config: Mamba2Config) -> dict[str, Any]:
    limits = [float(config.min_step), float(config.max_step or NO_LIMIT)]
    return {"time_step_limit": limits} if config.min_step or config.max_step else {}
