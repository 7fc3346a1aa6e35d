"""Puts low-rank adapters on a model's attention and feed-forward matrices."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_args

from flax import nnx

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.layers.adapter import Adapter
from moe_jax.layers.attention import Attention
from moe_jax.layers.basic import Linear
from moe_jax.layers.compressed import CompressedSparseAttention
from moe_jax.layers.latent import LatentAttention
from moe_jax.layers.mlp import MLP
from moe_jax.layers.moe import Experts
from moe_jax.sharding.weights import axes_within

Target = Literal["attention", "experts"]


@dataclasses.dataclass(frozen=True)
class LoRAConfig:
    rank: int = 8
    _: dataclasses.KW_ONLY
    alpha: float | None = None
    """The update is scaled by `alpha / rank`. None is twice the rank."""
    targets: tuple[Target, ...] = ("attention", "experts")
    """"experts" covers routed and shared experts, and dense MLPs."""

    def __post_init__(self) -> None:
        require_integers(self, "rank")
        if self.alpha is not None:
            require_numbers(self, "alpha")
        object.__setattr__(self, "targets", tuple(self.targets))
        require(self.targets, "targets is empty")
        for target in self.targets:
            require_choice("each of targets", target, get_args(Target))


def add_lora(module: nnx.Module, config: LoRAConfig, *, rngs: nnx.Rngs) -> None:
    """Changes no output at first. Train the variables of type `nnx.LoRAParam`, and no others."""
    require(not nnx.state(module, nnx.LoRAParam), "this module has adapters already")
    scale, axes = (config.alpha or 2 * config.rank) / config.rank, axes_within(module)
    slots = list(_slots(module, config.targets))
    require(slots, f"this module has no {' or '.join(config.targets)} to adapt")
    for owner, name, matrix in slots:
        setattr(owner, name, Adapter(matrix, config.rank, scale, axes=axes, rngs=rngs))


def _slots(module: nnx.Module, targets: tuple[Target, ...]) -> Iterator[tuple[Any, str, nnx.Param]]:
    kinds = {
        "attention": (Attention, LatentAttention, CompressedSparseAttention),
        "experts": (MLP, Experts),
    }
    for _, part in nnx.iter_modules(module):
        if not any(isinstance(part, kinds[target]) for target in targets):
            continue
        if isinstance(part, Experts):
            yield from (
                (part, f"{name}_adapter", getattr(part, name)) for name in ("gate", "up", "down")
            )
        for _, child in nnx.iter_children(part):
            if isinstance(child, Linear):
                yield child, "adapter", child.kernel
