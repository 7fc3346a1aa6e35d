"""A hop copies rows to the peers that need them (`there`), and adds up their answers (`back`).

The two are each other's transposes. A hop's buffers are fixed, and `admit` says what fits.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.common import sum_rows, take_rows
from moe_jax.kernels.fusion import materialized
from moe_jax.manual_axes import vary, vary_together
from moe_jax.sharding.mesh import Names

STATIC = {"static": True}


class Peers(NamedTuple):
    """The `size` devices along `axes`, `stride` apart, that take part in one collective."""

    axes: Names = ()
    size: int = 1
    stride: int = 1

    @property
    def groups(self) -> list[list[int]] | None:
        """As `axis_index_groups`."""
        if self.size == (total := lax.axis_size(self.axes)):
            return None
        grid = np.arange(total).reshape(-1, self.size, self.stride)
        return grid.swapaxes(1, 2).reshape(-1, self.size).tolist()

    @property
    def own(self) -> Array:
        """This device's place among them."""
        return lax.axis_index(self.axes) // self.stride % self.size

    def all_gather(self, x: Array) -> Array:
        x = vary(x, self.axes)
        return lax.all_gather(x, self.axes, axis_index_groups=self.groups, tiled=True)

    def all_to_all(self, x: Array) -> Array:
        if not self.axes:
            return x
        x = materialized(x)  # A CPU cuts out each peer's part by a kernel of its own.
        x = lax.all_to_all(x, self.axes, 0, 0, axis_index_groups=self.groups, tiled=True)
        return materialized(x)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AllGather:
    """Every row goes to every peer: best where most rows are for most peers anyway."""

    peers: Peers

    def arriving(self, rows: int) -> int:
        return self.peers.size * rows

    def admit(self, experts: Array) -> tuple["AllGather", Array]:
        return self, self.there(experts)

    def there(self, x: Shaped[Array, "rows d"]) -> Shaped[Array, "peers_times_rows d"]:
        return self.peers.all_gather(x)

    def back(self, y: Shaped[Array, "peers_times_rows d"]) -> Shaped[Array, "rows d"]:
        peers = self.peers
        if is_batch_invariant():  # A collective may add each part of its buffer in another order.
            return peers.all_to_all(y).reshape(peers.size, -1, y.shape[1]).sum(0)
        return lax.psum_scatter(y, peers.axes, axis_index_groups=peers.groups, tiled=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllToAll:
    """A row goes once to each peer that leads to any of its experts.

    Padded, each pair of peers has a slab of the buffer. Ragged, they share all of it.
    With no peer but the device itself, it only packs the rows that have an expert.
    """

    peers: Peers = dataclasses.field(metadata=STATIC)
    experts_per_peer: int = dataclasses.field(metadata=STATIC)
    slab: int = dataclasses.field(metadata=STATIC)
    """The buffer's rows, for each peer."""
    ragged: bool = dataclasses.field(default=False, metadata=STATIC)
    filled: float = dataclasses.field(default=1.0, metadata=STATIC)
    """The share of the buffer that even routing uses. `plan` reads it from the name stack."""
    # `admit` fills these in. With both maps, both ways are gathers.
    row_of_slot: Int[Array, " slots"] = None  # type: ignore[assignment]
    slots_of_row: Int[Array, "rows _"] = None  # type: ignore[assignment]
    sizes: Int[Array, "senders receivers"] | None = None

    def arriving(self, rows: int) -> int:
        return self.peers.size * self.slab

    def admit(self, experts: Int[Array, "rows k"]) -> tuple["AllToAll", Int[Array, "slots k"]]:
        """The hop for these rows, first come first served, and the experts of those that arrive."""
        (axes, peers, stride), (rows, k) = self.peers, experts.shape
        # Experts of other groups of peers, and -1, fall outside the range.
        first = lax.axis_index(axes) // (peers * stride) * peers if axes else 0
        peer = experts // self.experts_per_peer - first
        visits = (peer[..., None] == jnp.arange(peers)).any(1)
        through = jnp.cumsum(visits, axis=0, dtype=jnp.int32)  # Each peer's queue: [rows, peers]

        sizes, limit, start = None, jnp.asarray(self.slab), self.slab * jnp.arange(peers)
        if self.ragged:
            wanted = _within(through[-1:], peers * self.slab, axis=1)  # The sender's buffer.
            sizes = _within(self.peers.all_gather(wanted), peers * self.slab, axis=0)
            limit, start = sizes[self.peers.own], _starts(sizes, 1)[self.peers.own]
        slots = jnp.where(visits & (through <= limit), start + through - 1, -1)
        if peers > k:  # [rows, peers] -> [rows, k]
            is_repeat = jnp.tril(peer[:, :, None] == peer[:, None, :], -1).any(-1)
            slots = jax.vmap(take_rows, (0, 0, None))(slots, jnp.where(is_repeat, -1, peer), -1)
        place = jnp.full(peers * self.slab, -1, jnp.int32).at[slots]
        row = place.set(jnp.arange(rows)[:, None], mode="drop", wrap_negative_indices=False)
        hop = dataclasses.replace(self, row_of_slot=row, slots_of_row=slots, sizes=sizes)
        return hop, hop.there(experts + 1) - 1  # An empty slot holds zeros.

    def there(self, x: Shaped[Array, "rows d"]) -> Shaped[Array, "slots d"]:
        return self._swap(take_rows(x, self.row_of_slot), self.sizes)

    def back(self, y: Shaped[Array, "slots d"]) -> Shaped[Array, "rows d"]:
        sizes = None if self.sizes is None else self.sizes.T
        return sum_rows(self._swap(y, sizes), self.slots_of_row)

    def _swap(self, x: Array, sizes: Array | None) -> Array:
        if sizes is None:
            return self.peers.all_to_all(x)
        own = self.peers.own
        offsets = _starts(sizes, 1)[own], sizes[own], _starts(sizes, 0)[own], sizes[:, own]
        with jax.named_scope(f"filled={self.filled:.4f}"):
            return lax.ragged_all_to_all(
                *vary_together((x, jnp.zeros_like(x), *offsets)),
                axis_name=self.peers.axes,
                axis_index_groups=self.peers.groups,
            )


Hop = AllGather | AllToAll


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def _within(sizes: Array, total: int, axis: int) -> Array:
    """Cuts the last ones short, so that they add up to at most `total`."""
    return jnp.clip(total - _starts(sizes, axis), 0, sizes)
