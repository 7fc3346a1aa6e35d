"""The grouped matmul on its own, for rows that are already sorted by group.

It and its two transposes are each other's gradients, so every order of derivative is as fast.
"""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.autodiff import bilinear
from moe_jax.kernels.common import pad_axis, round_up, take_rows
from moe_jax.kernels.grouped_matmul.backend import Backend, Rows, Term, Unfused
from moe_jax.kernels.grouped_matmul.schedule import (
    Tile,
    Visit,
    over_experts,
    over_tiles,
    schedule_sorted,
    tile_heights,
)
from moe_jax.kernels.grouped_matmul.sorting import Groups, sort_into_groups
from moe_jax.kernels.in_place import as_bits, take_slice
from moe_jax.kernels.matmuls import einsum, outer_product

Sizes = Int[Array, " groups"]


def matmul(
    kernel: Backend | None,
    rows: Float[Array, "rows a"],
    matrices: Float[Array, "groups a b"],
    sizes: Sizes,
    transpose: bool = False,
) -> Float[Array, "rows b"]:
    """With each matrix transposed, if `transpose`. Without a `kernel`, in a CPU's loop."""

    def rows_gradient(dy: Array, matrices: Array, sizes: Array) -> Array:
        return matmul(kernel, dy, matrices, sizes, not transpose)

    def matrices_gradient(dy: Array, rows: Array, sizes: Array) -> Array:
        left, right = (dy, rows) if transpose else (rows, dy)
        return outer(kernel, left, right, sizes, dtype)

    dtype = matrices.dtype
    function = partial(_matmul_in_groups, kernel) if kernel else _matmul_in_a_loop
    function = partial(function, transpose)
    return bilinear(function, rows_gradient, matrices_gradient)(rows, matrices, sizes)


def outer(
    kernel: Backend | None,
    left: Float[Array, "rows a"],
    right: Float[Array, "rows b"],
    sizes: Sizes,
    dtype: Any,
) -> Float[Array, "groups a b"]:
    """`left.T @ right` within each group."""
    function = partial(_outer_in_groups, kernel) if kernel else _outer_in_a_loop
    return bilinear(
        partial(function, dtype),
        lambda dy, right, sizes: matmul(kernel, right, dy, sizes, transpose=True),
        lambda dy, left, sizes: matmul(kernel, left, dy, sizes),
    )(left, right, sizes)


def _matmul_in_a_loop(transpose: bool, rows: Array, matrices: Array, sizes: Array) -> Array:
    spec, width = ("ra,ba->rb", 1) if transpose else ("ra,ab->rb", 2)

    def run_tile(group: Array, tile: Tile, y: Array) -> Array:
        matrix = take_slice(matrices, group).astype(rows.dtype)
        results = as_bits(einsum(spec, tile.gather(rows), matrix), rows.dtype)
        return y.at[tile.targets(y)].set(results, mode="drop", wrap_negative_indices=False)

    heights = tile_heights(len(rows), matrices.shape)
    y = as_bits(jnp.zeros((len(rows), matrices.shape[width])), rows.dtype)
    schedule = schedule_sorted(sizes, len(rows), heights)
    return over_tiles(schedule, heights, run_tile, y).view(rows.dtype)


def _outer_in_a_loop(dtype: Any, left: Array, right: Array, sizes: Array) -> Array:
    def run_tile(tile: Tile, total: Array) -> Array:
        return total + outer_product(tile.gather(left), tile.gather(right))

    def run_group(visit: Visit, stack: Array) -> Array:
        total = visit.over_tiles(run_tile, jnp.zeros_like(left, jnp.float32, shape=shape[1:]))
        return lax.dynamic_update_index_in_dim(stack, as_bits(total, dtype), visit.expert, 0)

    shape = len(sizes), left.shape[1], right.shape[1]
    heights = tile_heights(len(left), shape)
    schedule = schedule_sorted(sizes, len(left), heights)
    return over_experts(schedule, heights, run_group, as_bits(jnp.zeros(shape), dtype)).view(dtype)


@dataclasses.dataclass(frozen=True)
class Loops(Unfused):
    """A CPU's loops, as a back end."""

    def ragged_matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        return _matmul_in_a_loop(transpose, rows, matrices, sizes)

    def ragged_outer(self, left: Array, right: Array, sizes: Array) -> Array:
        return _outer_in_a_loop(jnp.float32, left, right, sizes)


class _Layout:
    """Moves rows to where a kernel wants them, and its results back."""

    def __init__(self, kernel: Backend, sizes: Array, rows: int) -> None:
        self.in_place = kernel.tile == 1
        row = jnp.arange(rows, dtype=jnp.int32)
        if self.in_place:
            self.groups = Groups(sizes, pad_axis(row, 0, round_up(rows, kernel.row_multiple)), row)
        else:
            group = jnp.searchsorted(jnp.cumsum(sizes), row, side="right", method="compare_all")
            tiles = {"tile": kernel.tile, "multiple": kernel.row_multiple}
            self.groups = sort_into_groups(group.astype(jnp.int32), len(sizes), rows, **tiles)

    def enter(self, rows: Array) -> Rows:
        if self.in_place:
            return Rows(pad_axis(rows, 0, len(self.groups.assignment)))
        return Rows(take_rows(rows, self.groups.assignment))

    def leave(self, rows: Array) -> Array:
        if self.in_place:
            return self.groups.used(rows[: len(self.groups.row)])
        return take_rows(rows, self.groups.row)


def _matmul_in_groups(
    kernel: Backend, transpose: bool, rows: Array, matrices: Array, sizes: Array
) -> Array:
    layout = _Layout(kernel, sizes, len(rows))
    terms = [Term(layout.enter(rows), [matrices.astype(rows.dtype)])]
    no_weights = jnp.zeros_like(layout.groups.assignment, jnp.float32)
    (y,), _ = kernel.matmul(layout.groups, terms, no_weights, transpose=transpose)
    return layout.leave(y)


def _outer_in_groups(kernel: Backend, dtype: Any, left: Array, right: Array, sizes: Array) -> Array:
    layout = _Layout(kernel, sizes, len(left))
    return kernel.outer(layout.groups, layout.enter(left), [layout.enter(right)], dtype)[0]
