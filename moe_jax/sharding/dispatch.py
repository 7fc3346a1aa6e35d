"""Dropless expert parallelism: `dispatch` takes tokens to their experts, `combine` back.

Buffers fit nearly even routing, which takes one round. Skew adds rounds, and never memory.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.autodiff import forward_mode_only, with_backward_pass
from moe_jax.kernels.common import sum_rows, take_rows
from moe_jax.kernels.grouped_matmul.sorting import sort_into_groups
from moe_jax.kernels.tags import tag
from moe_jax.manual_axes import vary
from moe_jax.routing import Routing
from moe_jax.sharding.layout import Context, Layout
from moe_jax.sharding.mesh import Names, without

SLACK = 1.25
"""A buffer's size, over what even routing would put in it."""
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Round:
    """One pass of tokens to the experts and back: who travels, and by which collectives."""

    own_experts: int = dataclasses.field(metadata=STATIC)
    room: int = dataclasses.field(metadata=STATIC)
    """The most assignments that reach a device's experts."""
    expert_axes: Names = dataclasses.field(default=(), metadata=STATIC)
    gather_axes: Names = dataclasses.field(default=(), metadata=STATIC)
    """Of an all-gather on the way there, and a reduce-scatter on the way back."""
    tensor_axes: Names = dataclasses.field(default=(), metadata=STATIC)
    """Those that split each expert's width."""
    sort: bool = dataclasses.field(default=True, metadata=STATIC)
    """False leaves the sort by expert to a fused kernel."""
    slots: int = dataclasses.field(default=0, metadata=STATIC)
    """The rows of an all-to-all's buffer; 0 without one."""
    index: Int[Array, ""] | None = None
    turn: Int[Array, "tokens k"] | None = None
    """The round in which each assignment travels."""
    slot: Int[Array, "tokens k"] | None = None
    shares_slot: Bool[Array, "tokens k"] | None = None
    """Whether an earlier choice of the token has the same slot."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """What `dispatch` did, for the experts and for `combine`.

    `group_sizes` is [experts on this device]: how many of the sorted rows each one has.
    """

    group_sizes: Int[Array, " own_experts"] | None
    row: Int[Array, "arrived k"] | None
    """Each assignment's sorted row, or -1."""
    experts: Int[Array, "arrived k"]
    """Counted from this device's first expert."""
    weights: Float[Array, "arrived k"]
    slots: tuple[Array, Array] | None
    """Each all-to-all slot's token and each token's slots, so that both ways are gathers."""
    round: Round
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)


@standard_promotion()
@jax.named_scope("exchange")
def dispatch(
    x: Float[Array, "*tokens d"], routing: Routing, over: Context | Round | Names | str = ()
) -> tuple[Float[Array, "rows d"], Plan]:
    """Copies each token once for each of its experts, and sorts those rows by expert.

    Args:
        x: [..., d], with a `routing` of [..., k].
        over: inside `shard_map`, the axis or axes that split the experts, or a layer's `Context`.
            Each device then gets the rows for its own experts, from all of those devices.

    Returns:
        [rows, d] for `grouped_matmul`, zero past the last group, and the plan for `combine`.
    """
    round = over if isinstance(over, Round) else _only_round(routing, over)
    shape, k = x.shape[:-1], routing.experts.shape[-1]
    require_shape("routing.experts", routing.experts, (*shape, k))
    require_shape("routing.weights", routing.weights, (*shape, k))
    x, experts, weights = (
        a.reshape(-1, a.shape[-1]) for a in (x, routing.experts, routing.weights)
    )
    if round.turn is not None:
        experts = jnp.where(round.turn == round.index, experts, -1)

    slots = None
    if round.slots:  # [tokens, d] -> [devices * slab, d]
        x, experts, weights, slots = _send_slabs(x, experts, weights, round)
    if round.gather_axes:  # [tokens, d] -> [devices * tokens, d]
        x, experts, weights = _all_gather(x, experts, weights, round.gather_axes)
    experts = _own_ids(experts, round)
    if not round.sort:
        return x, Plan(None, None, experts, weights, slots, round, shape)
    groups = sort_into_groups(experts, round.own_experts, round.room)
    plan = Plan(groups.sizes, groups.row, experts, weights, slots, round, shape)
    return take_rows(x, groups.assignment // k), plan


@standard_promotion()
@jax.named_scope("exchange")
def combine(rows: Float[Array, "rows d"], plan: Plan) -> Float[Array, "*tokens d"]:
    """Undoes `dispatch`: each token gets the sum of its rows, times their routing weights.

    The experts' [rows, d] become [..., d]. Rows past the last group are not read.
    """
    round, y = plan.round, rows
    if plan.row is not None:
        require_shape("rows", rows, (min(round.room, plan.row.size), rows.shape[-1]))
        weights = plan.weights
        if round.tensor_axes:  # Those devices have equal rows, and their results get added up.
            weights = jnp.where(lax.axis_index(round.tensor_axes) == 0, weights, 0)
        y = (take_rows(rows, plan.row) * weights[..., None]).sum(1).astype(rows.dtype)
    if round.gather_axes:
        y = _reduce_scatter(y, round.gather_axes)
    if plan.slots:
        y = _return(y, plan.slots, round.expert_axes)
    return y.reshape(*plan.shape, -1)


@jax.named_scope("exchange")
def in_rounds(
    visit: Callable[[Any, Array, Routing, Round], Array],
    experts: Any,
    x: Float[Array, "*tokens d"],
    routing: Routing,
    layout: Layout,
    *,
    mean_k: int,
    sort: bool,
    at_once: bool = False,
) -> Float[Array, "*tokens d"]:
    """The sum of `visit(experts, x, routing, round)` over as many rounds as the load needs.

    Buffers are made for `mean_k` experts per token.
    """
    shape, k, devices = x.shape[:-1], routing.experts.shape[-1], layout.size(layout.expert)
    x, ids, weights = (a.reshape(-1, a.shape[-1]) for a in (x, routing.experts, routing.weights))
    own, widths = (routing.num_experts or 0) // devices, without(layout.tensor, layout.expert)
    round = Round(own, 0, layout.expert, (), widths, sort)
    at_once |= is_batch_invariant()

    # On a small mesh nearly every token visits nearly every device anyway, so all are gathered.
    gathered = layout.expert + widths if at_once or devices <= 2 * k else ()
    if gathered:
        x, ids, weights = _all_gather(x, ids, weights, gathered)
    if layout.expert and not gathered:
        round, count = schedule_all_to_all(ids, round, layout)
    elif at_once or 2 * (room := _with_slack(len(ids) * mean_k / devices)) > ids.size:
        round, count = dataclasses.replace(round, room=ids.size), None
    else:
        own_ids = _own_ids(ids, round)
        through = jnp.cumsum((own_ids >= 0) & (own_ids < own), dtype=jnp.int32)
        turn = tag((through.reshape(ids.shape) - 1) // room, "routing")
        round, count = dataclasses.replace(round, room=room, turn=turn), turn[-1, -1] + 1
        # Experts that sort may hold collectives, which a device that left early would block.
        count = lax.pmax(count, layout.axes) if sort else count

    if count is None:
        y = visit(experts, x, Routing(ids, weights), round)
    else:
        parts: Any = nnx.split(experts, nnx.Param, ...)
        graph, params, rest = parts
        y = _sum_rounds(
            partial(_visit, visit, graph), count, (round, ids, rest), (x, weights, params)
        )
    return (_reduce_scatter(y, gathered) if gathered else y).reshape(*shape, -1)


def schedule_all_to_all(
    experts: Int[Array, "tokens k"], round: Round, layout: Layout
) -> tuple[Round, Int[Array, ""]]:
    """Each round moves a slab of rows between every pair of devices. Also gives their number.

    In the first a token goes once to each device that holds any of its experts, and one summed
    row comes back. What did not fit follows in later rounds, a row for each assignment.
    """
    devices, (tokens, k), own = layout.size(layout.expert), experts.shape, round.own_experts
    total = devices * own
    passes_by = math.comb(total - own, k) / math.comb(total, k)
    slab = min(_with_slack(tokens * (1 - passes_by)), tokens)
    slab_room = max(_with_slack(tokens * k / devices), slab)

    device = jnp.where((experts >= 0) & (experts < total), experts // own, -1)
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
    round = dataclasses.replace(
        round,
        room=devices * slab_room * layout.size(round.tensor_axes),
        gather_axes=round.tensor_axes,
        slots=devices * slab,
        turn=(turn := jnp.where(device < 0, -1, jnp.where(fits, 0, 1 + later))),
        slot=device * slab + jnp.where(fits, visits - 1, place),
        shares_slot=fits & (earlier > 0),
    )
    # Over every axis: a device that left the loop early would block a collective in it.
    return tag((round, lax.pmax(turn.max(), layout.axes) + 1), "routing")


def _only_round(routing: Routing, over: Context | Names | str) -> Round:
    """With room for any load."""
    axes: Any = over.layout.expert if isinstance(over, Context) else over
    axes, total = tuple(jax.tree.leaves(axes)), routing.num_experts or 0
    devices = lax.axis_size(axes)
    require(total, "dispatch needs the number of experts: Routing(..., num_experts=)")
    require(total % devices == 0, f"the {devices} devices must divide num_experts ({total})")
    return Round(total // devices, routing.experts.size * devices, axes, axes)


def _with_slack(mean: float) -> int:
    """A small count also varies by chance."""
    return math.ceil(max(SLACK * mean, mean + 3 * math.sqrt(mean)))


def _own_ids(experts: Array, round: Round) -> Array:
    """Other devices' experts fall outside the range."""
    first = lax.axis_index(round.expert_axes) * round.own_experts if round.expert_axes else 0
    return experts - first


def _all_gather(x: Array, experts: Array, weights: Array, axes: Names) -> Any:
    x, *choices = lax.all_gather(vary((x, experts, weights), axes), axes, tiled=True)
    return tag(x, "dispatch"), *tag(choices, "routing")


def _reduce_scatter(y: Array, axes: Names) -> Array:
    if is_batch_invariant():  # A collective may add each part of its buffer in another order.
        return lax.all_to_all(y.reshape(lax.axis_size(axes), -1, y.shape[1]), axes, 0, 0).sum(0)
    return lax.psum_scatter(y, axes, tiled=True)


def _send_slabs(x: Array, experts: Array, weights: Array, round: Round) -> tuple[Any, ...]:
    (token, choice), axes = jnp.indices(experts.shape), round.expert_axes
    there = jnp.where(round.turn == round.index, round.slot, round.slots)  # type: ignore[arg-type]
    back = jnp.where(round.shares_slot, round.slots, there)  # type: ignore[arg-type]
    slots = jnp.full(round.slots, -1).at[back].set(token, mode="drop"), back
    ids = jnp.full((round.slots, experts.shape[1]), -1).at[there, choice].set(experts, mode="drop")
    slots, ids = tag((slots, lax.all_to_all(ids, axes, 0, 0, tiled=True)), "routing")
    x, weights = _send(x, slots, axes), _send(weights, slots, axes)
    return tag(x, "dispatch"), ids, tag(weights, "routing"), slots


def _there(x: Float[Array, "tokens d"], slots: Any, axes: Names) -> Float[Array, "slots d"]:
    return lax.all_to_all(take_rows(x, slots[0]), axes, 0, 0, tiled=True)


def _back(y: Float[Array, "slots d"], slots: Any, axes: Names) -> Float[Array, "tokens d"]:
    return sum_rows(lax.all_to_all(y, axes, 0, 0, tiled=True), slots[1])


def _with_transpose(move: Any, transpose: Any) -> Any:
    """Derived by JAX, a gather's transpose would be a scatter-add."""
    return with_backward_pass(
        lambda x, slots, axes: (move(x, slots, axes), slots),
        lambda axes, slots, dy: (transpose(dy, slots, axes), None),
        static_argnums=(2,),
    )


_send, _return = _with_transpose(_there, _back), _with_transpose(_back, _there)


def _visit(
    visit: Any, graph: Any, index: Any, fixed: Any, x: Any, weights: Any, params: Any
) -> Any:
    round, ids, rest = fixed
    round = dataclasses.replace(round, index=index)
    return visit(nnx.merge(graph, params, rest), x, Routing(ids, weights), round)


def _all_rounds(run: Callable[..., Array], count: Array, fixed: Any, operands: Any) -> Array:
    return _add_later(run, count, fixed, operands, run(0, fixed, *operands))


def _add_later(run: Any, count: Array, fixed: Any, operands: Any, first: Array) -> Array:
    total = lax.fori_loop(1, count, lambda index, y: y + run(index, fixed, *operands), first)
    return forward_mode_only(total)


def _forward(run: Any, count: Array, fixed: Any, operands: Any) -> tuple[Array, Any]:
    # The first round keeps what its backward pass needs. The others are computed again.
    first, pull_back_first = jax.vjp(partial(run, 0, fixed), *operands)
    return _add_later(run, count, fixed, operands, first), (pull_back_first, count, fixed, operands)


def _backward(run: Any, residuals: Any, dy: Array) -> tuple[Any, ...]:
    pull_back_first, count, fixed, operands = residuals

    def add_round(index: Array, gradients: Any) -> Any:
        _, pull_back = jax.vjp(partial(run, index, fixed), *operands)
        return jax.tree.map(jnp.add, gradients, pull_back(dy))

    # The matrices' first gradient stays out of the loop, so that it can overlap what follows.
    *of_tokens, of_matrices = pull_back_first(dy)
    start = *of_tokens, jax.tree.map(jnp.zeros_like, of_matrices)
    *of_tokens, later = forward_mode_only(lax.fori_loop(1, count, add_round, start))
    return None, None, (*of_tokens, jax.tree.map(jnp.add, of_matrices, later))


_sum_rounds = with_backward_pass(_forward, _backward, static_argnums=(0,), primal=_all_rounds)
