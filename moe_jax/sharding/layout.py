"""How a batch lies on the current mesh, and the collectives of tensor parallelism."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import require
from moe_jax.sharding.mesh import ROLES, Axes
from moe_jax.sharding.pieces import Pieces

Names = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """`Axes` on a mesh, without those of size 1. The default is one device.

    Between sublayers every device holds tokens of its own: rows are split over `rows`, and
    their sequence over `context` and then `tensor`.
    """

    sizes: tuple[tuple[str, int], ...] = ()
    rows: Names = ()
    fsdp: Names = ()
    expert: Names = ()
    context: Names = ()
    tensor: Names = ()
    zigzag: bool = False
    stored_tensor: Names = ()
    """How weights lie, which in decoding is not how they are used."""
    spare_fsdp: Names = ()
    """The expert axes, which also split the weights outside the experts that they divide."""
    invariant: bool = False

    @classmethod
    def of(cls, axes: Axes | None) -> "Layout":
        """For the mesh that `jax.set_mesh` has set."""
        mesh, axes = jax.sharding.get_abstract_mesh(), axes or Axes()
        require(isinstance(axes, Axes), f"axes must be an Axes or None, got {axes!r}")
        if mesh.empty:
            return cls()
        require(
            not mesh.manual_axes,
            f"moe_jax's layers use shard_map themselves, and cannot run inside another "
            f"(over {', '.join(mesh.manual_axes)})",
        )
        require(
            not (mesh.explicit_axes and mesh.auto_axes),
            f"the mesh mixes axis types: Explicit {mesh.explicit_axes} and Auto {mesh.auto_axes}",
        )
        roles = {
            role: tuple(name for name in names if mesh.shape[name] > 1)
            for role, names in _roles(axes, mesh).items()
        }
        carriers = dict.fromkeys(roles.pop("batch") + roles["fsdp"] + roles["expert"])
        rows = tuple(name for name in carriers if name not in roles["context"] + roles["tensor"])
        return cls(
            tuple(mesh.shape.items()),
            rows,
            **roles,
            zigzag=axes.zigzag and bool(roles["context"]),
            stored_tensor=roles["tensor"],
            spare_fsdp=roles["expert"],
            invariant=False,
        )

    def in_order(self) -> "Layout":
        """For a layer that treats each token alone, and so gains nothing from a zig-zag."""
        return dataclasses.replace(self, zigzag=False)

    def batch_invariant(self) -> "Layout":
        """Tensor axes carry rows, as in decoding: a product that they split would round apart."""
        return dataclasses.replace(self, rows=self.rows + self.tensor, tensor=(), invariant=True)

    def by_rows(self) -> "Layout":
        """For decoding, which has no sequence to split: every axis carries rows.

        Weights are gathered over the expert axes on entry, and not for each token.
        """
        whole: Any = {"context": (), "tensor": (), "spare_fsdp": ()}
        return dataclasses.replace(self, rows=self.axes, zigzag=False, **whole)

    @property
    def axes(self) -> Names:
        return self.rows + self.sequence

    @property
    def sequence(self) -> Names:
        return self.context + self.tensor

    def size(self, names: Names) -> int:
        return math.prod(dict(self.sizes)[name] for name in names)

    def spec_of_rows(self, batch: int) -> jax.P:
        """For an array that is not padded, and so is split only if the mesh divides it."""
        return jax.P(self.rows) if self.rows and batch % self.size(self.rows) == 0 else jax.P()

    @property
    def pieces(self) -> Pieces:
        """The parts of a row that devices hold between sublayers."""
        return Pieces(self.sizes, self.context, self.tensor, self.zigzag)

    @property
    def context_pieces(self) -> Pieces:
        """Those that they hold after `gather_tokens`."""
        return Pieces(self.sizes, self.context, (), self.zigzag)

    def gather_tokens(self, x: Float[Array, "batch own *rest"]) -> Float[Array, "batch seq *rest"]:
        """The tokens of all devices that split a sublayer's weights between them."""
        if not self.tensor:
            return x
        gathered = lax.all_gather(self.pieces.split(x), self.tensor, axis=2, tiled=True)
        return lax.collapse(gathered, 1, 3)

    def scatter_tokens(self, y: Float[Array, "batch seq *rest"]) -> Float[Array, "batch own *rest"]:
        """Adds up those devices' partial results, and returns to each its own tokens."""
        if not self.tensor:
            return y
        own = lax.psum_scatter(self.pieces.split(y), self.tensor, scatter_dimension=2, tiled=True)
        return lax.collapse(own, 1, 3)

    def all_heads(self, x: Float[Array, "batch seq own *d"]) -> Float[Array, "batch own heads *d"]:
        """From some heads of the gathered tokens to all heads of the device's own."""
        if not self.tensor:
            return x
        own = lax.all_to_all(self.pieces.split(x), self.tensor, 2, 3, tiled=True)
        return lax.collapse(own, 1, 3)

    @property
    def tensor_index(self) -> Array:
        return lax.axis_index(self.tensor) if self.tensor else jnp.int32(0)


def _roles(axes: Axes, mesh: jax.sharding.AbstractMesh) -> dict[str, Names]:
    roles = {role: getattr(axes, role) for role in ROLES}
    known = ", ".join(mesh.axis_names)
    if not any(roles.values()):
        roles = {role: (name,) * (name in mesh.axis_names) for role, name in ROLES.items()}
        require(
            any(roles.values()) or mesh.size == 1,
            f"the mesh's axes ({known}) are not make_mesh's: give their roles in axes=Axes(...)",
        )
    for role, names in roles.items():
        for name in names:
            require(
                name in mesh.axis_names,
                f"Axes names {name!r} as {role}, and the mesh's axes are {known}",
            )
    return roles
