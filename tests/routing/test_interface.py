"""Routings that users make, and sums of stats."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.documents import find_documents
from moe_jax.routing import count_routing
from tests.helpers import normal
from tests.routing.common import LOGITS, counts, top

EXPERTS, WEIGHTS = top(LOGITS, 3), normal(1, 2, 12, 3)


def test_a_routing_needs_only_experts_and_weights():
    routing = jax.jit(lambda routing: routing)(mj.Routing(EXPERTS, WEIGHTS))
    np.testing.assert_array_equal(routing.selected, EXPERTS)
    with pytest.raises(mj.InputError, match="num_experts="):
        routing.dense()
    dense = dataclasses.replace(routing, num_experts=8).dense()
    np.testing.assert_array_equal(np.take_along_axis(dense, EXPERTS, -1), WEIGHTS)


@pytest.mark.parametrize(("rule", "scope"), [("sign", "sequence"), ("quantile", "batch")])
def test_a_given_routing_is_counted_and_has_no_loss(rule, scope):
    config = mj.RouterConfig(8, 2, expert_loss=1.0, z_loss=1.0, bias_update=rule, loss_scope=scope)
    segment_ids = np.arange(24).reshape(2, 12) % 5

    @jax.jit
    def count(routing):
        return count_routing(config, routing, find_documents(segment_ids, (2, 12)))

    stats, load = count(mj.Routing(EXPERTS, WEIGHTS)), counts(EXPERTS[segment_ids != 0])
    chex.assert_trees_all_equal_shapes_and_dtypes(
        stats, jax.eval_shape(lambda: mj.route(LOGITS, config)[1])
    )
    np.testing.assert_array_equal(stats.counts, load)
    assert stats.aux_loss == 0
    bias = normal(2, 8)
    step = 1e-3 * np.sign(load.mean() - load) if rule == "sign" else 0
    np.testing.assert_allclose(mj.next_expert_bias(bias, stats), bias + step, atol=1e-6)


def test_stats_and_totals_work_with_sum_which_drops_the_choices():
    routing, plain = mj.route(LOGITS, mj.RouterConfig(8, 2))
    stats = dataclasses.replace(plain, choices=routing.selected)
    chex.assert_trees_all_equal(sum([stats]), plain)
    chex.assert_trees_all_equal(sum([stats, plain]), jax.tree.map(lambda x: 2 * x, plain))
    chex.assert_trees_all_equal(sum([stats.totals] * 2), (stats + stats).totals)
