"""Orders assignments by expert. Assignment `t * k + j` is choice j of token t."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.kernels.common import round_up, take_rows


def flat_experts(experts: Int[Array, "tokens k"], num_experts: int) -> Int[Array, " assignments"]:
    """Renames "none" to `num_experts`, which sorts last; as an index, -1 would wrap."""
    flat = experts.reshape(-1)
    return jnp.where((flat >= 0) & (flat < num_experts), flat, num_experts)


def group_sizes(groups: Int[Array, " items"], num_groups: int) -> Int[Array, " groups"]:
    return jnp.zeros(num_groups, jnp.int32).at[groups].add(1, mode="drop")


def stable_order(groups: Int[Array, " items"], num_groups: int) -> Int[Array, " items"]:
    """A stable argsort of values in [0, num_groups]."""
    if (num_groups + 1) * len(groups) >= 2**31:
        return jnp.argsort(groups).astype(jnp.int32)
    # One packed key sorts several times faster than a pair of arrays.
    packed = groups * len(groups) + jnp.arange(len(groups), dtype=jnp.int32)
    return lax.sort(packed, is_stable=False) % len(groups)


class Groups(NamedTuple):
    """The assignments as rows, sorted by expert. Each expert's rows start a new tile."""

    sizes: Int[Array, " num_experts"]
    """In rows, with the empty ones that fill the last tile."""
    assignment: Int[Array, " rows"]
    """-1 in an empty row."""
    row: Int[Array, "tokens k"]
    """-1 for an assignment to no expert."""

    def used(self, rows: Array) -> Array:
        """Zeroes the rows past the last group, which kernels leave unwritten."""
        is_used = jnp.arange(len(rows)) < self.sizes.sum()
        return jnp.where(is_used.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)

    def tiles(self, height: int) -> tuple[Int[Array, " tiles"], Int[Array, " one"]]:
        """Each tile's expert, and how many tiles have one."""
        stops = jnp.cumsum(self.sizes)
        starts = jnp.arange(0, len(self.assignment), height)
        experts = jnp.searchsorted(stops[:-1], starts, side="right", method="compare_all")
        return experts.astype(jnp.int32), stops[-1:] // height


def sort_into_groups(
    experts: Int[Array, "tokens k"],
    num_experts: int,
    max_rows: int,
    *,
    tile: int = 1,
    multiple: int = 1,
) -> Groups:
    """The number of rows is a `multiple`, and holds any `max_rows` assignments."""
    flat = flat_experts(experts, num_experts)
    order = stable_order(flat, num_experts)[:max_rows]
    # Counted from the sorted ids: atomic adds into a few counters would queue.
    ids = flat[order]
    counts = jnp.diff(jnp.searchsorted(ids, jnp.arange(num_experts + 1), method="compare_all"))
    gaps = -counts % tile
    rows = round_up(most_rows(len(order), num_experts, tile), multiple)
    row = jnp.arange(len(order)) + take_rows(jnp.cumsum(gaps) - gaps, ids)
    row = jnp.where(ids < num_experts, row, -1).astype(jnp.int32)
    assignment = jnp.full(rows, -1, jnp.int32)
    assignment = assignment.at[row].set(order, mode="drop", wrap_negative_indices=False)
    row = jnp.full_like(flat, -1).at[order].set(row, unique_indices=True)
    return Groups(counts + gaps, assignment, row.reshape(experts.shape))


def most_rows(assignments: int, num_experts: int, tile: int) -> int:
    return (assignments + min(assignments, num_experts) * (tile - 1)) // tile * tile
