"""The all-to-all exchange: each round moves a slab of rows between every pair of devices.

In the first round a token goes once to each device that holds any of its experts, and one summed
row comes back. What did not fit follows in later rounds, a row for each assignment.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.common import sum_rows, take_rows
from moe_jax.kernels.tags import tag
from moe_jax.sharding.layout import Layout, Names

SLACK = 1.25
"""A buffer's size, over what even routing would put in it."""


def with_slack(mean: float) -> int:
    """A small count also varies by chance."""
    return math.ceil(max(SLACK * mean, mean + 3 * math.sqrt(mean)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """When each assignment travels, and in which row of the slabs."""

    experts: Int[Array, "tokens k"]
    round: Int[Array, "tokens k"]
    """-1 for an assignment to no expert."""
    row: Int[Array, "tokens k"]
    shares_row: Bool[Array, "tokens k"]
    """Whether an earlier choice of the token has the same row."""
    rounds: Int[Array, ""]
    rows: int = dataclasses.field(metadata={"static": True})
    room: int = dataclasses.field(metadata={"static": True})
    """The most assignments that reach a device in one round."""
    axes: Names = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """One round's rows, from both ends, so that either direction is a gather."""

    token_of_row: Int[Array, " rows"]
    rows_of_token: Int[Array, "tokens k"]
    axes: Names = dataclasses.field(metadata={"static": True})


def plan_dispatch(experts: Int[Array, "tokens k"], own_experts: int, layout: Layout) -> Plan:
    devices, (tokens, k) = layout.size(layout.expert), experts.shape
    total = devices * own_experts
    passes_by = math.comb(total - own_experts, k) / math.comb(total, k)
    slab = min(with_slack(tokens * (1 - passes_by)), tokens)
    slab_room = max(with_slack(tokens * k / devices), slab)

    device = jnp.where((experts >= 0) & (experts < total), experts // own_experts, -1)
    # Each destination's queue: its tokens and its assignments so far. [tokens, devices]
    load = (device[..., None] == jnp.arange(devices)).sum(1, dtype=jnp.int32)
    visits, assignments = jnp.cumsum(load > 0, axis=0, dtype=jnp.int32), jnp.cumsum(load, axis=0)
    fits = (visits <= slab) & (assignments <= slab_room)
    waiting = assignments - load - assignments.max(0, where=fits, initial=0)

    visits, fits, waiting = (
        jnp.take_along_axis(x, device.clip(0), axis=1) for x in (visits, fits, waiting)
    )
    earlier = jnp.tril(device[:, :, None] == device[:, None, :], -1).sum(-1, dtype=jnp.int32)
    later, place = jnp.divmod(waiting + earlier, slab)
    own_round = jnp.where(device < 0, -1, jnp.where(fits, 0, 1 + later))
    row = device * slab + jnp.where(fits, visits - 1, place)
    # Over every axis: a device that left the loop early would block a collective in it.
    rounds = lax.pmax(own_round.max(), layout.axes) + 1
    sizes = devices * slab, devices * slab_room, layout.expert
    return tag(Plan(experts, own_round, row, fits & (earlier > 0), rounds, *sizes), "routing")


def dispatch(
    x: Float[Array, "tokens d_model"], weights: Float[Array, "tokens k"], plan: Plan, index: Array
) -> tuple[Float[Array, "rows d_model"], Int[Array, "rows k"], Float[Array, "rows k"], Route]:
    """What arrives in that round: rows, with their experts and weights. And the way back."""
    token, choice = jnp.indices(plan.row.shape)
    row = jnp.where(plan.round == index, plan.row, plan.rows)
    back = jnp.where(plan.shares_row, plan.rows, row)
    route = Route(jnp.full(plan.rows, -1).at[back].set(token, mode="drop"), back, plan.axes)
    experts = jnp.full((plan.rows, row.shape[1]), -1).at[row, choice].set(plan.experts, mode="drop")
    route, experts = tag((route, _swap(experts, route)), "routing")
    return tag(_send(x, route), "dispatch"), experts, tag(_send(weights, route), "routing"), route


@jax.custom_vjp
def combine(rows: Float[Array, "rows width"], route: Route) -> Float[Array, "tokens width"]:
    """Returns the rows to their tokens, and adds up each token's."""
    return sum_rows(_swap(rows, route), route.rows_of_token)


@jax.custom_vjp
def _send(x: Float[Array, "tokens width"], route: Route) -> Float[Array, "rows width"]:
    return _swap(take_rows(x, route.token_of_row), route)


def _swap(slabs: Array, route: Route) -> Array:
    # [destination * slab, ...] <-> [source * slab, ...]
    return lax.all_to_all(slabs, route.axes, 0, 0, tiled=True)


# Each is the other's transpose. Derived by JAX, it would be a scatter-add.
combine.defvjp(lambda y, route: (combine(y, route), route), lambda r, dy: (_send(dy, r), None))
_send.defvjp(lambda x, route: (_send(x, route), route), lambda r, dy: (combine(dy, r), None))
