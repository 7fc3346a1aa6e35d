"""Matmuls, sums and roundings whose bits follow from their operands alone."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt32

from moe_jax.manual_axes import vary_like

TILE = 8
"""Rows in each matmul. Fewer would slow training, and more would slow decoding."""
TERMS = 16
"""Terms that one pass of a sum adds up."""


def opaque_zero() -> UInt32[Array, ""]:
    """A zero that no compiler pass knows to be one."""
    start = lax.optimization_barrier(jnp.uint32(4))
    return lax.while_loop(lambda x: x > 0, lambda x: x >> 1, start)


def rounded(x: Array, zero: Array) -> Array:
    """`x`, by way of its bits, so that no later operation fuses with the one that gave it."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    # Not `^`: two of those would cancel, around a `+ 0` or a `* 1` that the compiler drops.
    return lax.bitcast_convert_type(bits | zero.astype(bits.dtype), x.dtype)


@partial(jax.jit, static_argnums=1)
def ordered_sum(x: Array, axes: tuple[int, ...]) -> Array:
    """From additions of whole slices, which unlike a reduction no compiler may reorder."""
    total = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    for axis in sorted(axes, reverse=True):
        while (length := total.shape[axis]) != 1:
            width = -(-length // TERMS) or 1
            count = -(-length // width) or 1
            first, *others = jnp.split(_pad(total, axis, count * width), count, axis)
            total = sum(others, first)
        total = total.squeeze(axis)
    return total.astype(x.dtype)


def tiled_dot(
    left: Array,
    right: Array,
    zero: Array,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    **_: Any,
) -> Array:
    """`lax.dot_general` as a loop over one matmul of one shape, whatever rows `left` has."""
    (left_sums, right_sums), (left_batch, right_batch) = dimension_numbers
    left_free = _others(left, left_batch, left_sums)
    right_free = _others(right, right_batch, right_sums)
    rows = _group(left, left_batch, left_free, left_sums)
    (batch, height, depth), count = rows.shape, -(-rows.shape[1] // TILE)
    tiles = _pad(rows, 1, count * TILE).reshape(batch, count, TILE, depth)
    dot = partial(jnp.dot, precision=precision, preferred_element_type=preferred_element_type)

    def from_the_left(matrix: Array, tiles: Array) -> Array:
        return _each(lambda tile: dot(matrix, tile), zero, tiles)

    def from_the_right(matrix: Array, tiles: Array) -> Array:
        return _each(lambda tile: dot(tile, matrix), zero, tiles)

    # The matrix stays as it lies: to transpose it would cost several matmuls of one tile.
    if right.ndim - 1 in right_sums:
        matrices = _group(right, right_batch, right_free, right_sums)
        y = _each(from_the_left, zero, matrices, tiles.mT).mT
    else:
        y = _each(from_the_right, zero, _group(right, right_batch, right_sums, right_free), tiles)
    shape = [left.shape[i] for i in (*left_batch, *left_free)]
    return lax.collapse(y, 1, 3)[:, :height].reshape(shape + [right.shape[i] for i in right_free])


def _others(x: Array, batch: Sequence[int], summed: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]


def _group(x: Array, *groups: Sequence[int]) -> Array:
    """With one axis for each group of axes."""
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


def _each(function: Callable[..., Array], zero: Array, *stacks: Array) -> Array:
    """`lax.map`, in a loop that the compiler cannot unroll."""

    def one(i: Any) -> Array:
        items = [
            lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) for x in stacks
        ]
        return lax.optimization_barrier(function(*lax.optimization_barrier(items)))

    if (count := len(stacks[0])) == 1:
        return one(0)[None]
    item = jax.eval_shape(one, 0)
    blank = vary_like(jnp.zeros((count, *item.shape), item.dtype), stacks)

    def step(i: Array, results: Array) -> Array:
        return lax.dynamic_update_index_in_dim(results, one(i), i, 0, allow_negative_indices=False)

    return lax.fori_loop(zero.astype(jnp.int32), count, step, blank) if count else blank


def _pad(x: Array, axis: int, size: int) -> Array:
    widths = [(0, size - x.shape[axis] if i == axis else 0) for i in range(x.ndim)]
    return x if size == x.shape[axis] else jnp.pad(x, widths)
