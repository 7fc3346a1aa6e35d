"""Context parallelism: a sequence cut into equal pieces, and what passes between their devices."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from moe_jax.kernels.common import ceil_div
from moe_jax.kernels.fusion import materialized

Tree = TypeVar("Tree")
Table = Int[np.ndarray, "devices slots"]
"""The number in the sequence of each piece that each device holds."""


@dataclasses.dataclass(frozen=True)
class SequenceShards:
    """A device's tokens are its pieces, end to end.

    Context shard p of P holds chunk p; or, in a zig-zag, chunks p and 2P-1-p of 2P. The
    tensor axis cuts each chunk further.
    """

    mesh: tuple[tuple[str, int], ...]
    context: tuple[str, ...]
    tensor: tuple[str, ...]
    zigzag: bool

    @property
    def axes(self) -> tuple[str, ...]:
        # In the mesh's order, which is how ppermute numbers devices whatever it is given.
        return tuple(name for name, _ in self.mesh if name in self.context + self.tensor)

    @property
    def per_device(self) -> int:
        return 1 + self.zigzag

    @property
    def count(self) -> int:
        return self._held.size

    def split(
        self, x: Shaped[Array, "batch own *rest"]
    ) -> Shaped[Array, "batch slots piece *rest"]:
        return x.reshape(len(x), self.per_device, x.shape[1] // self.per_device, *x.shape[2:])

    def take(self, tree: Tree) -> Tree:
        """This device's part of whole sequences: from [batch, seq, ...] to [batch, own, ...]."""
        return self._take(tree) if self.axes else tree

    @partial(jax.jit, static_argnums=0)  # Each layer asks many times.
    def _take(self, tree: Tree) -> Tree:
        pieces = [_entry(slot, lax.axis_index(self.axes), 0) for slot in self._held.T]

        def own(x: Array) -> Array:
            x = x.reshape(len(x), self.count, -1, *x.shape[2:])
            return jnp.concatenate([_entry(x, piece, 1) for piece in pieces], axis=1)

        return materialized(jax.tree.map(own, materialized(tree)))

    def gather(self, x: Shaped[Array, "batch own *rest"]) -> Shaped[Array, "batch seq *rest"]:
        """Whole sequences, in order."""
        if not self.axes:
            return x
        pieces = lax.all_gather(self.split(x), self.axes, axis=1, tiled=True)
        if (order := np.argsort(self._held.ravel())).tolist() != sorted(order):
            pieces = pieces.at[:, order].get(unique_indices=True)
        return lax.collapse(pieces, 1, 3)

    def with_halo(
        self, x: Shaped[Array, "batch own *rest"], size: int
    ) -> Shaped[Array, "batch slots halo_and_piece *rest"]:
        """Each piece after the `size` tokens before it, or as many as the last piece has.

        Before a sequence's start there are zeros.
        """
        pieces = self.split(x)
        length = pieces.shape[2]
        halos = [
            self._move(pieces[:, :, max(hop * length - size, 0) :], self._held, self._held - hop)
            for hop in range(min(ceil_div(size, length), self.count - 1), 0, -1)
        ]
        return jnp.concatenate([*halos, pieces], axis=2)

    def map(self, function: Callable[..., Any], *split: Any) -> Any:
        """`function` on each slot of [batch, slots, ...] arrays, its results joined end to end."""
        if not self.zigzag:
            return function(*jax.tree.map(lambda x: x[:, 0], split))
        by_slot = lax.map(lambda x: function(*x), jax.tree.map(lambda x: x.swapaxes(0, 1), split))
        return jax.tree.map(lambda y: lax.collapse(y.swapaxes(0, 1), 1, 3), by_slot)

    def from_blocks(self, x: Array) -> Array:
        """From the contiguous block that a `PartitionSpec` gives a device, to its pieces."""
        return self._exchange(x, self._blocks, self._held)

    def to_blocks(self, x: Array) -> Array:
        return self._exchange(x, self._held, self._blocks)

    def _exchange(self, x: Array, held: Table, wanted: Table) -> Array:
        return lax.collapse(self._move(self.split(x), held, wanted), 1, 3) if self.zigzag else x

    def _move(self, pieces: Array, held: Table, wanted: Table) -> Array:
        """One permutation for each pair of slots. A piece that nobody holds comes as zeros."""
        holder = {piece: place for place, piece in np.ndenumerate(held)}
        routes = defaultdict(list)
        for (device, slot), piece in np.ndenumerate(wanted):
            if piece in holder:
                source, source_slot = holder[piece]
                routes[source_slot, slot].append((source, device))
        moved = [jnp.zeros_like(pieces[:, 0])] * self.per_device
        for (source_slot, slot), pairs in routes.items():
            moved[slot] += lax.ppermute(pieces[:, source_slot], self.axes, pairs)
        return jnp.stack(moved, axis=1)

    @property
    def _blocks(self) -> Table:
        block = self._coordinate(self.context + self.tensor)
        return block[:, None] * self.per_device + np.arange(self.per_device)

    @property
    def _held(self) -> Table:
        chunk, part = self._coordinate(self.context), self._coordinate(self.tensor)
        chunks = [chunk, 2 * chunk.max() + 1 - chunk][: self.per_device]
        return np.stack(chunks, axis=1) * (part.max() + 1) + part[:, None]

    def _coordinate(self, names: tuple[str, ...]) -> Int[np.ndarray, " devices"]:
        """Each device's index along these axes together."""
        sizes = {name: size for name, size in self.mesh if name in self.axes}
        grid = dict(zip(sizes, np.indices(tuple(sizes.values())), strict=True))
        index = np.zeros(math.prod(sizes.values()), np.int32)
        for name in names:
            index = index * sizes[name] + grid[name].ravel()
        return index


def _entry(x: Any, index: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False, allow_negative_indices=False)
