"""Dropless expert parallelism: tokens visit the devices that hold their experts.

Buffers fit nearly even routing, which takes one round. Skew adds rounds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.grouped_matmul import ExpertExtras, ExpertMatrices
from moe_jax.kernels.tags import tag
from moe_jax.sharding.dispatch import Plan, combine, dispatch, plan_dispatch, with_slack
from moe_jax.sharding.layout import Layout, Names
from moe_jax.sharding.rounds import in_rounds

Own = tuple[ExpertMatrices, ExpertExtras]
"""A device's experts, or its part of their width."""
Apply = Callable[..., Array]
"""From the most assignments that can be its own, tokens, their experts and weights, and `Own`,
to the weighted sums."""


@jax.named_scope("exchange")
def exchange_experts(
    apply: Apply,
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    own: Own,
    layout: Layout,
) -> Float[Array, "tokens d_model"]:
    """Each token's weighted sum over its experts, wherever they lie."""
    widths = tuple(name for name in layout.tensor if name not in layout.expert)
    matrices, extras = own
    if widths and extras.bias is not None:  # The devices' outputs get added up.
        down = jnp.where(lax.axis_index(widths) == 0, extras.bias.down, 0)
        own = matrices, extras._replace(bias=extras.bias._replace(down=down))
    if layout.expert and device_class() != "cpu":  # Or the rounds' loop would copy them as stored.
        own = jax.tree.map(lambda stack: stack.astype(x.dtype), matrices), own[1]
    # On a small mesh nearly every token visits nearly every device anyway.
    if layout.size(layout.expert) <= 2 * experts.shape[1] or is_batch_invariant():
        work = partial(_own_share, apply, layout)
        return _all_gather(work, layout.expert + widths, x, experts, weights, own)
    return _all_to_all(apply, layout, widths, x, experts, weights, own)


def _all_gather(
    work: Callable[..., Array], axes: Names, x: Array, experts: Array, weights: Array, own: Own
) -> Array:
    if not axes:
        return work(x, experts, weights, own)
    # [tokens, ...] -> [devices * tokens, ...] -> [tokens, d_model]
    x, *choices = lax.all_gather((x, experts, weights), axes, tiled=True)
    y = work(tag(x, "dispatch"), *tag(choices, "routing"), own)
    if is_batch_invariant():  # A collective may add each part of its buffer in another order.
        return lax.all_to_all(y.reshape(lax.axis_size(axes), -1, y.shape[1]), axes, 0, 0).sum(0)
    return lax.psum_scatter(y, axes, tiled=True)


def _own_share(
    apply: Apply, layout: Layout, x: Array, experts: Array, weights: Array, own: Own
) -> Array:
    """Of all devices' tokens, the part of the sums that this device's experts give."""
    experts = _own_ids(experts, own, layout)
    room = with_slack(experts.size / layout.size(layout.expert))
    if 2 * room > experts.size or is_batch_invariant():
        return apply(experts.size, x, experts, weights, own)
    is_own = (experts >= 0) & (experts < len(own[0].gate))
    through = jnp.cumsum(is_own.ravel(), dtype=jnp.int32)
    rounds = tag((through.reshape(experts.shape) - 1) // room, "routing")

    def run(index: Array, plan: Any, x: Array, weights: Array, own: Own) -> Array:
        experts, rounds = plan
        return apply(room, x, jnp.where(rounds == index, experts, -1), weights, own)

    return in_rounds(run, rounds[-1, -1] + 1, (experts, rounds), (x, weights, own))


def _all_to_all(
    apply: Apply, layout: Layout, widths: Names, x: Array, experts: Array, weights: Array, own: Own
) -> Array:
    plan = plan_dispatch(experts, len(own[0].gate), layout)
    work = partial(apply, plan.room * layout.size(widths))

    def run(index: Array, plan: Plan, x: Array, weights: Array, own: Own) -> Array:
        rows, ids, row_weights, route = dispatch(x, weights, plan, index)
        rows = _all_gather(work, widths, rows, _own_ids(ids, own, layout), row_weights, own)
        return combine(rows, route)

    return in_rounds(run, plan.rounds, plan, (x, weights, own))


def _own_ids(experts: Array, own: Own, layout: Layout) -> Array:
    """Other devices' experts fall outside the range."""
    return experts - lax.axis_index(layout.expert) * len(own[0].gate) if layout.expert else experts
