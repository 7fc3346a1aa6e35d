import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import moe_jax as mj
from tests.helpers import normal
from tests.routing.common import sigmoid, top

SKEWED = normal(0, 4, 256, 8) + np.linspace(0, 2, 8, dtype=np.float32)
BIAS = 0.1 * normal(1, 8)


def test_the_sign_rule():
    counts = np.array([[0, 2, 4, 2], [2**24 + 1, 2**24, 2**24, 2**24]])
    bias = mj.update_expert_bias(np.zeros((2, 4)), counts, 0.5)
    assert_array_equal(bias, [[0.5, 0, -0.5, 0], [-0.5, 0.5, 0.5, 0.5]])


def stats_of(config, bias, parts=1):
    first, *rest = (mj.route(z, config, bias=bias)[1] for z in np.split(SKEWED, parts))
    return sum(rest, first)


def test_the_histogram_rule_finds_the_quantile_of_the_whole_step():
    config = mj.RouterConfig(8, 2, score="sigmoid", bias_update="quantile")
    scores = sigmoid(SKEWED).reshape(-1, 8)
    needed = np.sort(scores + BIAS)[:, -3:-2] - scores
    width = (np.ptp(BIAS) + 2) / 1000
    edges = BIAS.min() - 1 + width * np.arange(1001)
    expected = []
    for column in needed.T:
        below = np.searchsorted(np.sort(column), edges)
        i = np.searchsorted(below, 256)
        expected.append(edges[i - 1] + width * (256 - below[i - 1]) / (below[i] - below[i - 1]))
    for parts in (1, 4):
        bias = mj.next_expert_bias(BIAS, stats_of(config, BIAS, parts))
        assert_allclose(bias, expected - np.mean(expected), atol=1e-5)


def test_the_micro_batch_rule_averages_exact_quantiles_of_the_logits():
    config = mj.RouterConfig.from_megatron(
        {
            "num_experts": 8,
            "moe_router_load_balancing_type": "quantile_balancing",
            "moe_router_quantile_balancing_ema": 0.25,
        }
    )
    assert_array_equal(mj.route(SKEWED, config, bias=BIAS)[0].experts, top(SKEWED + BIAS))
    margins = SKEWED - np.sort(SKEWED + BIAS)[..., -3:-2]
    expected = 0.25 * BIAS - 0.75 * np.sort(margins, axis=1)[:, -65].mean(0)
    bias = mj.next_expert_bias(BIAS, stats_of(config, BIAS, 4))
    assert_allclose(bias, expected - expected.mean(), atol=1e-6)


@pytest.mark.parametrize("rule", ["sign", "quantile", "micro_batch_quantile"])
def test_each_rule_balances_a_skewed_router_and_ignores_an_empty_step(rule):
    config = mj.RouterConfig(8, 2, score="sigmoid", bias_update=rule, bias_rate=0.005)
    bias = np.zeros(8, np.float32)
    assert stats_of(config, bias).overload > 2
    for _ in range(60):
        bias = mj.next_expert_bias(bias, stats_of(config, bias))
    assert stats_of(config, bias).overload < 1.1
    _, empty = mj.route(SKEWED, config, bias=bias, segment_ids=np.zeros((4, 256), int))
    assert_array_equal(mj.next_expert_bias(bias, empty), bias)
