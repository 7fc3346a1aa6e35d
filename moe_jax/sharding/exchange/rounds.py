"""Runs the experts on a device's tokens: chunk by chunk, and then in as many rounds as skew needs.

Buffers fit nearly even routing, which takes one round for each chunk. Skew adds rounds, and never
memory. The chunks do not depend on each other, so one can travel while another is multiplied.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.autodiff import forward_mode_only, with_backward_pass
from moe_jax.kernels.common import pad_axis
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.tags import tag
from moe_jax.manual_axes import max_over, vary, vary_like
from moe_jax.routing import Routing
from moe_jax.sharding.dispatch import Round
from moe_jax.sharding.exchange.balance import place_experts
from moe_jax.sharding.exchange.hops import AllToAll, Peers
from moe_jax.sharding.exchange.overlap import Visit, staggered
from moe_jax.sharding.exchange.schedule import Schedule
from moe_jax.sharding.mesh import Names


@jax.named_scope("exchange")
def in_rounds(
    visit: Callable[[Any, Routing, Round, Array], Visit],
    experts: Any,
    x: Float[Array, "*tokens d"],
    routing: Routing,
    schedule: Schedule,
) -> Float[Array, "*tokens d"]:
    """The sum of `visit(experts, routing, round, x)` over rounds that take each assignment once."""
    shape, layout = x.shape, schedule.layout
    x, ids, weights = (a.reshape(-1, a.shape[-1]) for a in (x, routing.experts, routing.weights))
    ids = vary_like(jnp.where(ids < schedule.num_experts, ids, -1), x)
    own, is_fused = schedule.num_experts // schedule.devices, getattr(experts, "is_fused", False)
    if is_fused and schedule.spare_experts:  # Other modules may know their experts by index.
        experts, ids = _balanced(experts, ids, schedule)
        own += schedule.spare_experts

    hops = schedule.hops(own)
    room, always_fits = schedule.room(hops)
    in_fp8 = is_fused and getattr(experts, "fp8", None) is not None
    empty = Round(own, room, hops, layout.expert, schedule.tensor_axes, not is_fused, in_fp8)

    split: Any = nnx.split(experts, _may_have_gradient, ...)
    graph, params, rest = split
    rounds, operands = _Rounds(visit, graph, empty, schedule), (x, weights, params)
    if not hops and always_fits:
        return rounds.run([empty.admit(ids)], ids, rest, *operands).reshape(shape)
    return _exchange(rounds, always_fits, ids, rest, operands).reshape(shape)


@partial(jax.jit, static_argnums=(0, 1))  # Traced and differentiated once, for all layers.
def _exchange(rounds: "_Rounds", always_fits: bool, ids: Array, rest: Any, operands: Any) -> Array:
    chunks = _deal(materialized(ids), rounds.schedule.chunks, -1)
    first = list(map(rounds.empty.admit, chunks))
    if always_fits:
        return rounds.run(first, ids, rest, *operands)
    left = _collect(list(map(Round.left_over, first, chunks)), len(ids))
    queue = tag((left, _any_left(left, rounds.schedule.layout.axes)), "routing")
    return _all_rounds(rounds, (first, ids, rest), queue, operands)


def _balanced(experts: Any, ids: Array, schedule: Schedule) -> tuple[Any, Array]:
    """The experts that this device computes, and each assignment's copy, from this very batch."""
    axes = schedule.layout.expert
    loads = (ids[..., None] == jnp.arange(schedule.num_experts)).sum((0, 1), dtype=jnp.int32)
    loads = lax.psum(vary(loads, axes + schedule.tensor_axes), axes + schedule.tensor_axes)
    placement = tag(place_experts(loads, schedule.devices, schedule.spare_experts), "routing")
    return placement.lend(experts, axes), placement.assign(ids, lax.axis_index(axes) * len(ids))


def _may_have_gradient(_: Any, weight: Any) -> bool:
    """A quantized matrix has none."""
    floats = (jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(weight))
    return isinstance(weight, nnx.Param) and all(floats)


def _deal(x: Array, chunks: int, blank: int) -> list[Array]:
    """Like cards, so that every chunk has the same mix of documents."""
    if chunks == 1:
        return [x]
    x = pad_axis(x, 0, len(x) + -len(x) % chunks, blank)
    return list(jnp.unstack(x.reshape(-1, chunks, x.shape[1]), axis=1))


def _collect(chunks: list[Array], tokens: int) -> Array:
    return chunks[0] if len(chunks) == 1 else lax.collapse(jnp.stack(chunks, 1), 0, 2)[:tokens]


def _any_left(ids: Int[Array, "tokens k"], axes: Names) -> Bool[Array, ""]:
    """Over every axis: a device that left the loop early would block a collective in it."""
    return max_over(ids.max(), axes) >= 0


@dataclasses.dataclass(frozen=True)
class _Rounds:
    visit: Any
    graph: Any
    empty: Round
    schedule: Schedule

    def run(
        self, rounds: list[Round], ids: Array, rest: Any, x: Array, weights: Array, params: Any
    ) -> Array:
        """Each round takes its own chunk of the tokens."""
        experts, chunks = nnx.merge(self.graph, params, rest), len(rounds)
        routings = map(Routing, _deal(ids, chunks, -1), _deal(weights, chunks, 0))
        visits = [partial(self.visit, experts, *x) for x in zip(routings, rounds, strict=True)]
        # The ids travel first, or the first chunk's would queue behind the second's rows.
        planned = jnp.stack([round.experts[0, 0] for round in rounds]).max()
        usual = self.schedule.assignments // self.schedule.chunks  # For estimates of the time.
        with jax.named_scope(f"assignments={usual},groups={self.empty.own_experts}"):
            return _collect(staggered(visits, _deal(x, chunks, 0), planned), len(x))

    def add_later(self, term: Callable[[Any], Any], queue: Any, rest: Any, total: Any) -> Any:
        """Adds `term(run)` for each later round, where `run(x, weights, params)` is its output."""
        empty, schedule = self.empty, self.schedule
        if schedule.chunks > 1:  # Each takes one chunk's worth of the tokens that still wait.
            waiting = AllToAll(Peers(), empty.own_experts * schedule.devices, schedule.chunk_size)
            empty = dataclasses.replace(empty, hops=(waiting, *empty.hops))

        def next_round(state: Any) -> Any:
            ids, _, total = state
            round = empty.admit(ids)
            total = jax.tree.map(jnp.add, total, term(partial(self.run, [round], ids, rest)))
            ids = round.left_over(ids)
            return ids, _any_left(ids, schedule.layout.axes), total

        return forward_mode_only(lax.while_loop(lambda x: x[1], next_round, (*queue, total))[2])


def _output(rounds: _Rounds, fixed: Any, queue: Any, operands: Any) -> Array:
    first = rounds.run(*fixed, *operands)
    return rounds.add_later(lambda run: run(*operands), queue, fixed[-1], first)


def _forward(rounds: _Rounds, fixed: Any, queue: Any, operands: Any) -> tuple[Array, Any]:
    # The first rounds keep what their backward pass needs. The others are computed again.
    first, pull_back_first = jax.vjp(partial(rounds.run, *fixed), *operands)
    y = rounds.add_later(lambda run: run(*operands), queue, fixed[-1], first)
    return y, (pull_back_first, queue, fixed[-1], operands)


def _backward(rounds: _Rounds, residuals: Any, dy: Array) -> tuple[Any, ...]:
    pull_back_first, queue, rest, operands = residuals
    first = pull_back_first(dy)
    total = rounds.add_later(lambda run: jax.vjp(run, *operands)[1](dy), queue, rest, first)
    return None, None, total


# The number of rounds depends on data, so JAX cannot transpose their loop.
_all_rounds = with_backward_pass(_forward, _backward, static_argnums=(0,), primal=_output)
