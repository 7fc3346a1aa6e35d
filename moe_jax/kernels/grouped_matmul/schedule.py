"""Cuts each expert's rows into tiles for the CPU.

XLA needs static shapes, and a CPU wastes time both on padding and on small matmuls. So
a few tile heights are compiled, and each expert takes the shortest that holds its rows.
Only an expert that overflows them all loops over tiles and adds up their gradients.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.invariance import is_batch_invariant
from moe_jax.invariance.arithmetic import TILE
from moe_jax.kernels.autodiff import forward_mode_only
from moe_jax.kernels.common import ceil_div, round_up
from moe_jax.kernels.grouped_matmul.sorting import flat_experts, group_sizes, stable_order
from moe_jax.kernels.in_place import as_bits
from moe_jax.kernels.matvec import MOST_ROWS, suits_matvec
from moe_jax.manual_axes import vary_like

Carry = TypeVar("Carry")

HEIGHTS_PER_MEAN_LOAD = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2)
LARGEST_MEAN_LOAD = 512  # Taller tiles leave the cache and gain nothing.
IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""Checks of an index would be half of these loops' instructions, and of their compile time."""


class Schedule(NamedTuple):
    """Experts are visited by tile height. A visit's rows are a run of `assignments`."""

    assignments: Int[Array, " rows"]
    experts: Int[Array, " visits"]
    starts: Int[Array, " visits"]
    sizes: Int[Array, " visits"]
    first_visit: Int[Array, " heights_and_end"]


class Tile(NamedTuple):
    start: Int[Array, ""]
    assignments: Int[Array, " height"]
    valid: Bool[Array, " height"]

    def gather(self, source: Array, k: int = 1) -> Array:
        """Each row of `source` has `k` assignments."""
        bits = as_bits(source, source.dtype).at[lax.div(self.assignments, jnp.int32(k))]
        return self.zero_invalid(bits.get(**IN_BOUNDS)).view(source.dtype)

    def zero_invalid(self, rows: Array) -> Array:
        # Those rows are other experts' tokens: a NaN there would survive a weight of zero.
        return jnp.where(self.valid.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)

    def scatter_add(self, target: Array, rows: Array, k: int = 1) -> Array:
        return target.at[self.targets(target, k)].add(
            rows, mode="drop", wrap_negative_indices=False
        )

    def store(self, table: Array, rows: Array) -> Array:
        """In sorted order. A last tile spills onto rows that the next visit then writes."""
        return update_rows(table, rows, self.start)

    def load(self, table: Array) -> Array:
        # A gather, because XLA fuses a dynamic slice into its users and then runs them scalar.
        return self.zero_invalid(
            table.at[self.start + jnp.arange(len(self.valid))].get(**IN_BOUNDS)
        )

    def targets(self, target: Array, k: int = 1) -> Int[Array, " height"]:
        """Past the end for an invalid row."""
        return lax.select(
            self.valid,
            lax.div(self.assignments, jnp.int32(k)),
            jnp.full_like(self.assignments, len(target)),
        )


class Visit(NamedTuple):
    """One expert's rows."""

    expert: Int[Array, ""]
    start: Int[Array, ""]
    size: Int[Array, ""]
    height: int
    one_tile: bool
    assignments: Int[Array, " rows"]

    def tile(self, done: Array) -> Tile:
        """The one after so many rows."""
        start = self.start + done
        own = lax.dynamic_slice_in_dim(
            self.assignments, start, self.height, allow_negative_indices=False
        )
        return Tile(start, own, jnp.arange(self.height) < self.size - done)

    def over_tiles(self, body: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
        if self.one_tile:
            return body(self.tile(jnp.int32(0)), carry)
        count = lax.div(self.size + self.height - 1, jnp.int32(self.height))
        return lax.fori_loop(0, count, lambda i, x: body(self.tile(i * self.height), x), carry)


def update_rows(table: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(table, rows, start, 0, allow_negative_indices=False)


def tile_heights(assignments: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For matrices [..., experts, d_model, d_expert]. Only the last height is ever repeated."""
    num_experts, d_model, d_expert = shape[-3:]
    load = min(ceil_div(assignments, num_experts), LARGEST_MEAN_LOAD)
    if is_batch_invariant():  # With one height, a token's experts are added in a fixed order.
        return (round_up(ceil_div(load, 8), TILE),)
    if load <= 4:  # Reading the matrices is the whole cost.
        return 8, 32
    if d_model * d_expert <= 2**15:  # Small matmuls gain less than more heights cost to compile.
        return (16 if load <= 8 else round_up(ceil_div(load, 2), 32),)
    if load <= 16:
        return (8, 16, 32) if load <= 8 else (16, 32, 32)
    heights = sorted({round_up(math.ceil(load * share), 32) for share in HEIGHTS_PER_MEAN_LOAD})
    return *heights, round_up(heights[-1] * 3 // 8, 32)


def inference_heights(assignments: int, tokens: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`tile_heights`, with tiles for `matvec` if many experts will have so few rows."""
    num_experts = shape[-3]
    if assignments > 2 * MOST_ROWS * num_experts or not suits_matvec(1, shape):
        return tile_heights(assignments, shape)
    tallest = (8, 32) if tokens > 16 else (16,)
    return *(x for x in (1, 2, MOST_ROWS) if x < 2 * tokens), *tallest * (tokens > MOST_ROWS)


def make_schedule(
    experts: Int[Array, "tokens k"], num_experts: int, max_rows: int, heights: tuple[int, ...]
) -> Schedule:
    flat = flat_experts(experts, num_experts)
    sizes = group_sizes(flat, num_experts)
    visited, first_visit = _order_by_height(sizes, heights)
    visit_of_expert = jnp.append(stable_order(visited, num_experts), num_experts)

    sizes = sizes[visited]
    assignments = stable_order(visit_of_expert[flat], num_experts)[:max_rows]
    return Schedule(
        assignments=jnp.pad(assignments, (0, max(heights))),
        experts=visited,
        starts=jnp.cumsum(sizes) - sizes,
        sizes=sizes,
        first_visit=first_visit,
    )


def schedule_sorted(sizes: Int[Array, " groups"], rows: int, heights: tuple[int, ...]) -> Schedule:
    """For rows that are already sorted by group."""
    visited, first_visit = _order_by_height(sizes, heights)
    assignments = jnp.pad(jnp.arange(rows, dtype=jnp.int32), (0, max(heights)))
    starts = jnp.cumsum(sizes) - sizes
    return Schedule(assignments, visited, starts[visited], sizes[visited], first_visit)


def _order_by_height(sizes: Array, heights: tuple[int, ...]) -> tuple[Array, Array]:
    too_short = jnp.sum(sizes[:, None] > jnp.array(heights[:-1], jnp.int32), axis=1)
    height_index = jnp.where(sizes > 0, too_short, len(heights)).astype(jnp.int32)
    first_visit = jnp.sum(height_index[:, None] < jnp.arange(len(heights) + 1), 0, jnp.int32)
    return stable_order(height_index, len(heights)), first_visit


def _visit(schedule: Schedule, heights: tuple[int, ...], which: int, i: Array) -> Visit:
    expert, start, size = (
        lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)
        for x in (schedule.experts, schedule.starts, schedule.sizes)
    )
    return Visit(
        expert, start, size, heights[which], which < len(heights) - 1, schedule.assignments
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

    def step(which: int, i: Array, carry: Carry) -> Carry:
        return body(_visit(schedule, heights, which, i), carry)

    carry = vary_like(carry, schedule)
    for which in range(len(heights)):
        first, stop = schedule.first_visit[which], schedule.first_visit[which + 1]
        carry = lax.fori_loop(first, stop, partial(step, which), carry)
    return forward_mode_only(carry)


def over_tiles(
    schedule: Schedule,
    heights: tuple[int, ...],
    body: Callable[[Array, Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `body(expert, tile, carry)` over all tiles.

    No loop is nested, so XLA drops what nothing reads, such as the outputs in a recomputation.
    """

    def step(which: int, state: Any) -> Any:
        i, done, carry = state
        visit = _visit(schedule, heights, which, i)
        carry, done = body(visit.expert, visit.tile(done), carry), done + visit.height
        is_last = done >= visit.size
        return i + is_last, jnp.where(is_last, 0, done), carry

    state = vary_like((jnp.int32(0), jnp.int32(0), carry), schedule)
    for which in range(len(heights)):
        goes_on = partial(lambda stop, state: state[0] < stop, schedule.first_visit[which + 1])
        state = lax.while_loop(goes_on, partial(step, which), state)
    return forward_mode_only(state[2])
