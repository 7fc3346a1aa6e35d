"""A grouped matmul from at most three batched matmuls, for GPUs without a kernel.

`lax.ragged_dot` may compile to a dense matmul over all groups. Here groups are padded to
tiles of half the mean load, so the work is about 1.5 times the rows under any routing.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.kernels.common import ceil_div, round_up, take_rows
from moe_jax.kernels.grouped_matmul.backend import Unfused
from moe_jax.kernels.matmuls import einsum
from moe_jax.manual_axes import vary_like


class _Tiles(NamedTuple):
    """A pass has at most one tile per group, which bounds the gathered matrices."""

    group: Int[Array, "passes tiles"]
    rows: Int[Array, "passes tiles height"]
    """Past the end where a tile is padding."""
    slot_of_row: Int[Array, " rows"]


def _cut(num_rows: int, sizes: Array) -> _Tiles:
    num_groups = len(sizes)
    height = round_up(ceil_div(num_rows, 2 * num_groups), 16)
    most_tiles = min(num_rows, num_rows // height + num_groups)
    passes = ceil_div(most_tiles, num_groups)
    tiles = round_up(most_tiles, passes)

    tile_counts = -(-sizes // height)
    first_tile, first_row = jnp.cumsum(tile_counts) - tile_counts, jnp.cumsum(sizes) - sizes
    group = jnp.repeat(jnp.arange(num_groups), tile_counts, total_repeat_length=tiles)
    offset = (jnp.arange(tiles) - first_tile[group])[:, None] * height + jnp.arange(height)
    rows = jnp.where(offset < sizes[group, None], first_row[group, None] + offset, num_rows)
    shift = jnp.repeat(first_tile * height - first_row, sizes, total_repeat_length=num_rows)
    return _Tiles(
        group.reshape(passes, -1), rows.reshape(passes, -1, height), jnp.arange(num_rows) + shift
    )


@dataclasses.dataclass(frozen=True)
class BatchedMatmuls(Unfused):
    row_multiple: int = 1

    def ragged_matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        tiles = _cut(len(rows), sizes)
        spec = "tra,tba->trb" if transpose else "tra,tab->trb"

        def one_pass(tile: tuple[Array, Array]) -> Array:
            return einsum(spec, take_rows(rows, tile[1]), matrices[tile[0]]).astype(rows.dtype)

        padded = lax.map(one_pass, (tiles.group, tiles.rows))
        return padded.reshape(-1, padded.shape[-1])[tiles.slot_of_row]

    def ragged_outer(self, left: Array, right: Array, sizes: Array) -> Array:
        tiles = _cut(len(left), sizes)

        def one_pass(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
            per_tile = einsum("tra,trb->tab", take_rows(left, tile[1]), take_rows(right, tile[1]))
            return total.at[tile[0]].add(per_tile, indices_are_sorted=True), None

        zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
        return lax.scan(one_pass, vary_like(zeros, left), (tiles.group, tiles.rows))[0]
