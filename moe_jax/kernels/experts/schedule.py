"""Cuts each expert's rows into tiles for the CPU.

XLA needs static shapes, and a CPU wastes time both on padding and on small products. So
a few tile heights are compiled, and each expert takes the one that suits its load.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.common import ceil_div, round_up
from moe_jax.kernels.experts.sorting import flat_experts, group_sizes, stable_order

Carry = TypeVar("Carry")

HEIGHTS_PER_MEAN_LOAD = (0.25, 0.5, 0.875, 1.25, 1.75)
LARGEST_MEAN_LOAD = 512  # Taller tiles leave the cache and gain nothing.
TILE_OVERHEAD_ROWS = 100  # Packing the matrices and adding their gradients, in rows of work.


class Schedule(NamedTuple):
    """Experts are visited by tile height, and their rows are stored in that order."""

    assignments: Int[Array, " rows"]
    experts: Int[Array, " visits"]
    starts: Int[Array, " visits"]
    sizes: Int[Array, " visits"]
    first_visit: Int[Array, " heights_and_end"]


class Tile(NamedTuple):
    start: Int[Array, ""]
    assignments: Int[Array, " height"]
    valid: Bool[Array, " height"]


class Visit(NamedTuple):
    """One expert's rows."""

    expert: Int[Array, ""]
    start: Int[Array, ""]
    size: Int[Array, ""]
    height: int
    assignments: Int[Array, " rows"]

    def over_tiles(self, body: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
        def step(index: Array, carry: Carry) -> Carry:
            done = index * self.height
            start = self.start + done
            assignments = lax.dynamic_slice_in_dim(self.assignments, start, self.height)
            return body(Tile(start, assignments, jnp.arange(self.height) < self.size - done), carry)

        return lax.fori_loop(0, -(-self.size // self.height), step, carry)


def tile_heights(assignments: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For matrices of shape [..., experts, d_model, d_expert]."""
    num_experts, d_model, d_expert = shape[-3:]
    mean_load = ceil_div(assignments, num_experts)
    if mean_load <= 4:  # Reading the matrices is the whole cost.
        return (8,)
    load = min(mean_load, LARGEST_MEAN_LOAD)
    if d_model * d_expert <= 2**15:  # Small products gain less than more heights cost to compile.
        return (round_up(ceil_div(load, 2), 32),)
    return tuple(sorted({round_up(math.ceil(load * share), 32) for share in HEIGHTS_PER_MEAN_LOAD}))


def make_schedule(
    experts: Int[Array, "tokens k"], num_experts: int, heights: tuple[int, ...]
) -> Schedule:
    flat = flat_experts(experts, num_experts)
    sizes = group_sizes(flat, num_experts)

    height = jnp.array(heights)
    cost = -(-sizes[:, None] // height) * (height + TILE_OVERHEAD_ROWS)
    height_index = jnp.where(sizes > 0, cost.argmin(1), len(heights)).astype(jnp.int32)
    visited = stable_order(height_index, len(heights))
    visit_of_expert = jnp.append(stable_order(visited, num_experts), num_experts)

    sizes = sizes[visited]
    return Schedule(
        assignments=jnp.pad(stable_order(visit_of_expert[flat], num_experts), (0, heights[-1])),
        experts=visited,
        starts=jnp.cumsum(sizes) - sizes,
        sizes=sizes,
        first_visit=jnp.pad(jnp.cumsum(group_sizes(height_index, len(heights))), (1, 0)),
    )


def over_experts(
    schedule: Schedule,
    heights: tuple[int, ...],
    body: Callable[[Visit, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `body` over the experts that have rows.

    One loop per height: with a `switch` in a single loop, XLA copies the carry.
    """

    def step(height: int, i: Array, carry: Carry) -> Carry:
        rows = schedule.starts[i], schedule.sizes[i], height, schedule.assignments
        return body(Visit(schedule.experts[i], *rows), carry)

    for i, height in enumerate(heights):
        first, stop = schedule.first_visit[i], schedule.first_visit[i + 1]
        carry = lax.fori_loop(first, stop, partial(step, height), carry)
    return carry
