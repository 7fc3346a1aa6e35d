"""What is drawn at random follows its distribution, and belongs to its token."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import moe_jax as mj
from tests.helpers import assert_close
from tests.routing.common import KEY, LOGITS, counts, shares, softmax

DRAWS = 20_000
SAMPLING_ERROR = 4.5 * 0.5 / DRAWS**0.5
ROW = np.array([1.0, 0.2, -0.5, 0.6], np.float32)


def repeated(row):
    return np.tile(row, (4, DRAWS // 4, 1))


def assert_frequencies(experts, expected):
    assert_allclose(counts(experts, len(expected)) / DRAWS, expected, atol=SAMPLING_ERROR)


def test_gumbel_samples_without_replacement_from_the_softmax():
    routing, _ = mj.route(repeated(ROW), mj.RouterConfig(4, 2, select="gumbel"), key=KEY)
    p = softmax(ROW)
    assert_frequencies(routing.experts[..., 0], p)
    assert_frequencies(routing.experts[..., 1], p @ shares(p * (1 - np.eye(4))))


def test_gumbel_after_first_keeps_the_best_expert():
    config = mj.RouterConfig(4, 2, select="gumbel_after_first")
    routing, _ = mj.route(repeated(ROW), config, key=KEY)
    assert not routing.experts[..., 0].any()
    assert_frequencies(routing.experts[..., 1], [0, *softmax(ROW[1:])])


def test_sparsemixer_samples_close_experts_and_shrinks_only_the_value():
    row = np.array([50.0, 49.4, 10.0, 45.0], np.float32)
    config = mj.RouterConfig(4, 2, select="sparsemixer", normalize=False)

    def first_weights(logits):
        routing, _ = mj.route(logits, config, key=KEY)
        return routing.weights[..., 0].sum(), routing

    grads, routing = jax.grad(first_weights, has_aux=True)(repeated(row))
    p, first = softmax(row[:2]), np.asarray(routing.experts[..., 0])
    assert_frequencies(first, [*p, 0, 0])
    assert_array_equal(routing.experts[..., 1], 1 - first)
    factor = routing.weights[..., 0] / p[first]
    assert_allclose(factor[first == 0], 1, rtol=1e-5)
    shrunk = np.isclose(factor[first == 1], 0.3333, rtol=1e-5)
    assert_allclose(factor[first == 1][~shrunk], 1, rtol=1e-5)
    assert shrunk.mean() == pytest.approx(0.75, abs=2 * SAMPLING_ERROR)
    assert_allclose(grads[..., 0], np.where(first == 0, 1, -1) * p.prod(), rtol=1e-4)


def test_random_priority_keeps_every_position_equally_often():
    config = mj.RouterConfig(4, 1, capacity=mj.Capacity(1.0, priority="random"))
    kept = jax.vmap(lambda key: mj.route(np.tile(ROW, (2, 4, 1)), config, key=key)[0].experts == 0)
    kept = kept(jax.random.split(KEY, DRAWS))
    assert_array_equal(kept.sum((1, 2, 3)), 2)
    assert_allclose(kept.mean(0), 0.25, atol=SAMPLING_ERROR)


def test_jitter_is_uniform_and_independent():
    config = mj.RouterConfig(4, 1, jitter=0.1)
    factors = mj.router_logits(repeated(ROW), np.eye(4), config, key=KEY).reshape(-1, 4) / ROW
    levels = np.linspace(0, 1, 11)
    assert_allclose(np.quantile(factors, levels), 0.9 + 0.2 * levels, atol=0.2 * SAMPLING_ERROR)
    assert_allclose(np.corrcoef(factors.T), np.eye(4), atol=2 * SAMPLING_ERROR)


@pytest.mark.parametrize("select", ["gumbel", "gumbel_after_first", "sparsemixer"])
def test_noise_does_not_depend_on_padding_or_micro_batches(select):
    config, logits = mj.RouterConfig(8, 2, select=select), 100 + LOGITS
    whole = mj.route(logits, config, key=KEY)[0].dense()
    assert not np.array_equal(whole, mj.route(logits, config, key=jax.random.key(1))[0].dense())

    around = ((0, 0), (3, 2))
    padded, mask = np.pad(logits[1:], (*around, (0, 0))), np.pad(np.ones((1, 12), int), around)
    part, _ = mj.route(padded, config, segment_ids=mask, key=mj.row_keys(KEY, 2)[1:])
    assert_close(part.dense()[:, 3:-2], whole[1:])


def test_noise_without_a_key_is_refused():
    with pytest.raises(mj.InputError, match="pass key="):
        mj.route(LOGITS, mj.RouterConfig(8, 2, select="gumbel"))
