"""The mesh, and what each of its axes is for."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from moe_jax.errors import InputError, require, require_integers

Names = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Axes:
    """Gives a mesh's axes their roles. With no names at all, they are `make_mesh`'s.

    An `fsdp` or `expert` axis also carries rows of the batch, unless it carries the sequence.
    Over an axis with no role, all devices do the same work.
    """

    batch: Names = None
    fsdp: Names = None
    """Splits weights, which are gathered a layer at a time."""
    expert: Names = None
    context: Names = None
    """Splits the sequence."""
    tensor: Names = None
    """Splits heads, experts' widths and the vocabulary; and, between those, the sequence."""
    zigzag: bool = False
    """Whether each context shard holds an early and a late piece, which evens causal work."""

    def __post_init__(self) -> None:
        for role in ROLES:
            given = getattr(self, role)
            names = tuple(given) if isinstance(given, tuple | list) else (given,) * bool(given)
            require(
                all(isinstance(name, str) for name in names) and len(set(names)) == len(names),
                f"{role} must be a mesh axis's name, or several distinct ones; got {given!r}",
            )
            object.__setattr__(self, role, names)
        splitting = [
            name for role in ("batch", "context", "tensor") for name in getattr(self, role)
        ]
        for name in splitting:
            require(
                splitting.count(name) == 1,
                f"axis {name!r} can be only one of batch, context and tensor",
            )


ROLES = {
    "batch": "data",
    "fsdp": "fsdp",
    "expert": "expert",
    "context": "context",
    "tensor": "tensor",
}
"""The name that `make_mesh` gives each role's axis, from the slowest link to the fastest."""


def make_mesh(
    *, data: int = 1, fsdp: int = 1, expert: int = 1, context: int = 1, tensor: int = 1
) -> Mesh:
    """A mesh for `jax.set_mesh`. One process may use a whole fraction of its devices."""
    sizes = {"data": data, "fsdp": fsdp, "expert": expert, "context": context, "tensor": tensor}
    require_integers(SimpleNamespace(**sizes), *sizes)
    needed, devices = math.prod(sizes.values()), jax.devices()
    fits = len(devices) % needed == 0 if jax.process_count() == 1 else len(devices) == needed
    require(
        fits,
        f"the mesh ({describe_mesh(sizes)}) needs {needed} devices, which does not fit the "
        f"{len(devices)} ({devices[0].device_kind}) here",
    )
    auto = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), auto, devices=devices[:needed])


def place(tree: Any, specs: Any) -> Any:
    """Lays arrays out on the current mesh, if there is one, whatever its type of axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return jax.sharding.reshard(tree, specs)
    return tree if mesh.empty else jax.lax.with_sharding_constraint(tree, specs)


def replicated(tree: Any) -> Any:
    """Small results, whole on every device, so that any host can read them."""
    return place(tree, jax.P())


def describe_mesh(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "all axes 1"


def simulate_devices(count: int) -> None:
    """Makes JAX run on `count` simulated CPU devices. Call it before anything computes."""
    # With fewer threads than waiting collectives, jax 0.10 and 0.11 can hang.
    os.environ.setdefault("PJRT_NPROC", str(max(4 * count, 32)))
    jax.config.update("jax_platforms", "cpu")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise InputError(f"cannot simulate {count} devices: JAX has already started") from error
