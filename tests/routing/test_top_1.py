"""A lone expert's normalised weight is 1, and the router must still learn from the task."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import moe_jax as mj
from tests.helpers import normal

LOGITS, COTANGENT = normal(0, 2, 5, 4), normal(1, 2, 5, 1)


def weights_and_gradient(**options):
    config = mj.RouterConfig(4, 1, scale=2.0, **options)
    weights, pull_back = jax.vjp(lambda z: mj.route(z, config)[0].weights, LOGITS)
    return weights, pull_back(COTANGENT)[0]


@pytest.mark.parametrize("options", [{}, {"normalize": False, "normalize_after_drop": True}])
def test_the_weight_stays_one_and_has_the_gradient_of_its_score(options):
    weights, gradient = weights_and_gradient(**options)
    scores = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
    expected = scores.max(-1, keepdims=True) * (np.eye(4)[scores.argmax(-1)] - scores)
    assert_array_equal(weights, 2)
    assert_allclose(gradient, 2 * COTANGENT * expected, atol=1e-6)


def test_the_true_gradient_is_zero():
    weights, gradient = weights_and_gradient(straight_through=False)
    assert_array_equal(weights, 2)
    assert_allclose(gradient, 0, atol=1e-6)
