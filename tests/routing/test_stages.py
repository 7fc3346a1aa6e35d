"""Stages without vectors, against computations by hand."""

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moe_jax as mj
from tests.helpers import assert_close, normal, temporaries
from tests.routing.common import LOGITS, expert_loss, pick, shares, softmax, top

# Experts [0, 1], [1, 0], [0, 2], [1, 0]; the last two tokens are the most decided.
CONTESTED = np.log(np.array([[[5, 4, 1], [3, 6, 1], [8, 0.5, 1.5], [2, 7, 1]]], np.float32))


@pytest.mark.parametrize(
    ("priority", "experts", "slots"),
    [
        ("weight", [[0, -1], [1, -1], [0, 2], [1, -1]], [[0, -1], [0, -1], [1, 0], [1, -1]]),
        ("position", [[0, 1], [1, 0], [-1, 2], [-1, -1]], [[0, 0], [1, 1], [-1, 0], [-1, -1]]),
        ("choice", [[0, -1], [1, -1], [0, 2], [1, -1]], [[0, -1], [0, -1], [1, 0], [1, -1]]),
    ],
)
def test_priorities_and_slots(priority, experts, slots):
    config = mj.RouterConfig(3, 2, capacity=mj.Capacity(0.75, priority=priority))
    routing, stats = mj.route(CONTESTED, config)
    assert_array_equal(routing.experts[0], experts)
    assert_array_equal(routing.slots()[0], slots)
    assert (stats.dropped, stats.dropped_share) == (3, 3 / 8)

    combine = np.zeros((1, 4, 3, 2))
    for token, choice in np.argwhere(np.array(experts) >= 0):
        place = 0, token, experts[token][choice], slots[token][choice]
        combine[place] = routing.weights[0, token, choice]
    assert_close(routing.combine(), combine)
    assert_array_equal(routing.dispatch(), combine > 0)


def test_choice_priority_fills_slots_with_first_choices_first():
    routing, _ = mj.route(
        CONTESTED, mj.RouterConfig(3, 2, capacity=mj.Capacity(9, priority="choice"))
    )
    assert_array_equal(routing.slots()[0], [[0, 2], [0, 2], [1, 0], [1, 3]])


def test_equal_weights_keep_the_earliest_tokens():
    logits = normal(0, 1, 1024, 8)
    by_weight, by_position = (
        mj.route(logits, mj.RouterConfig(8, 1, capacity=mj.Capacity(priority=priority)))[0]
        for priority in ("weight", "position")
    )
    assert_array_equal(by_weight.experts, by_position.experts)


def test_dropless_views_have_as_many_slots_as_the_largest_load():
    routing, _ = mj.route(CONTESTED, mj.RouterConfig(3, 2))
    chex.assert_shape(routing.combine(), (1, 4, 3, 4))
    assert_close(jax.jit(lambda r: r.combine(5))(routing).sum(-1), routing.dense())
    with pytest.raises(mj.InputError, match="pass capacity="):
        jax.jit(lambda r: r.combine())(routing)


def test_capacity_is_raised_and_then_cut():
    assert mj.Capacity(1.1).slots(80, 8, True) == 11
    assert mj.Capacity(0.1, minimum=5).slots(80, 8, True) == 5
    assert mj.Capacity(0.1, minimum=5, maximum=3).slots(80, 8, True) == 3


def test_ties_go_to_the_lower_index():
    logits = np.array([[[-200, 0, -0.0, 0, 1, 1, 0, 0]]], np.float32)  # gelu(-200) is -0.0.
    assert_array_equal(
        mj.route(logits, mj.RouterConfig(8, 4, score="gelu"))[0].experts, [[[4, 5, 0, 1]]]
    )
    grouped = mj.RouterConfig(8, 3, groups=mj.Groups(4, 2))
    assert_array_equal(mj.route(logits * 0, grouped)[0].experts, [[[0, 1, 2]]])


def test_sinkhorn_equals_the_iteration_without_logarithms():
    logits = normal(0, 2, 64, 8) + np.arange(8, dtype=np.float32) / 2
    a, v = np.exp(logits[0].astype(np.float64)), np.ones(8)
    while True:
        previous, v = v, 1 / (8 * (1 / (64 * a @ v)) @ a)
        if np.abs(v - previous).mean() <= 1e-4:
            break
    mask = np.array([[1] * 64, [0] * 64])
    routing, _ = mj.route(logits, mj.RouterConfig(8, 2, select="sinkhorn"), segment_ids=mask)
    assert_array_equal(routing.experts[0], top(a * v))


def test_the_sequence_scope_averages_over_packed_documents():
    segment_ids = np.array([[7] * 3 + [2] * 5 + [7] * 2 + [0] * 2, [0] + [7] * 11])
    documents = LOGITS[0, :3], LOGITS[0, 3:8], LOGITS[0, 8:10], LOGITS[1, 1:]
    config = mj.RouterConfig(8, 2, expert_loss=1.0, loss_scope="sequence")
    _, stats = mj.route(LOGITS, config, segment_ids=segment_ids)
    assert_close(stats.aux_loss, np.mean([expert_loss(softmax(z), top(z)) for z in documents]))


@pytest.mark.parametrize("scope", ["batch", "micro_batch", "sequence", "all_layers"])
def test_unequal_micro_batches_add_up_to_the_documented_pool(scope):
    config = mj.RouterConfig(8, 2, expert_loss=1.0, loss_scope=scope)
    mask = np.arange(12) < np.array([[12], [3]])
    first, second = (mj.route(LOGITS[[i]], config, segment_ids=mask[[i]])[1] for i in range(2))
    apart = [expert_loss(softmax(z), top(z)) for z in (LOGITS[0], LOGITS[1, :3])]
    expected = {"micro_batch": np.average(apart, weights=[12, 3]), "sequence": np.mean(apart)}
    expected = expected.get(scope, expert_loss(softmax(LOGITS[mask]), top(LOGITS[mask])))
    totals = (first + second).totals
    assert_close((first + second).aux_loss, expected)
    assert_close(first.loss(totals) + second.loss(totals), expected)


def test_the_orthogonal_loss():
    kernel = np.array([[3.0, 1.0], [0.0, 1.0]])  # The columns are 45 degrees apart.
    config = mj.RouterConfig(2, 1, orthogonal_loss=2.0)
    _, stats = mj.route(LOGITS[..., :2], config, kernel=kernel)
    assert stats.aux_loss == pytest.approx(2.0 * 0.25)
    assert np.isfinite(jax.grad(mj.orthogonal_loss)(kernel * 0)).all()
    with pytest.raises(mj.InputError, match="pass kernel="):
        mj.route(LOGITS[..., :2], config)


def test_health_figures():
    _, stats = mj.route(CONTESTED, mj.RouterConfig(3, 1))
    assert_close(stats.load, np.array([1.5, 1.5, 0]))
    assert (stats.overload, stats.idle_experts, stats.dropped_share) == (1.5, 1, 0)
    p = softmax(CONTESTED)
    assert_close(stats.entropy, -(p * np.log(p)).sum(-1).mean())


def test_gate_dtypes():
    x, kernel = normal(0, 1, 5, 64), normal(1, 64, 4)

    def logits(dtype, x=x, kernel=kernel):
        return mj.router_logits(x, kernel, mj.RouterConfig(4, 1, gate_dtype=dtype))

    def quantized(values, axis):
        scale = np.abs(values).max(axis, keepdims=True) / 448
        return (values / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale

    rounded = jnp.asarray(x, jnp.bfloat16)
    assert logits("input", rounded).dtype == jnp.bfloat16
    assert_close(logits("float32", rounded), np.asarray(rounded, np.float64) @ kernel, 1e-6)
    narrow = jnp.asarray(kernel, jnp.bfloat16)
    exact = np.asarray(rounded, np.float64) @ np.asarray(narrow, np.float64)
    assert_close(logits("float32", rounded, narrow), exact, 1e-6)
    assert_close(logits("float8"), quantized(x, -1) @ quantized(kernel, 0))
    cancelling = np.array([[[4097.0, -4096.0]]]), np.array([[4097.0], [4098.0]])
    assert jax.jit(lambda *a: logits("float64", *a))(*cancelling) == 1
    for dtype in ("float8", "float64"):
        dx = jax.jit(jax.grad(lambda x, dtype=dtype: logits(dtype, x).sum()))(x)
        assert_close(dx, np.broadcast_to(kernel.sum(1), x.shape))


def squared(logits):
    return logits**2


def worst_experts(candidates):
    return jax.lax.top_k(-candidates.keys, candidates.config.top_k)[1]


@pytest.mark.parametrize(
    "stages",
    [
        {"score": squared, "select": worst_experts},
        {"score": f"{__name__}:squared", "select": f"{__name__}:worst_experts"},
    ],
)
def test_a_users_own_functions(stages):
    routing, _ = mj.route(LOGITS, mj.RouterConfig(8, 2, **stages))
    assert_array_equal(routing.experts, top(-(LOGITS**2)))
    assert_close(routing.weights, shares(pick(LOGITS**2, routing.experts)))


def test_replay_takes_the_given_experts_with_live_weights():
    replay = top(-LOGITS)
    routing, _ = mj.route(LOGITS, mj.RouterConfig(8, 2), replay=replay)
    assert_close(routing.weights, softmax(pick(LOGITS, replay)))
    sparsemixer = mj.RouterConfig.preset("phi_moe", num_experts=8)
    first, _ = mj.route(LOGITS, sparsemixer, train=False)
    assert_close(mj.route(LOGITS, sparsemixer, replay=first.experts)[0], first)


def test_no_temporary_of_tokens_by_choices_by_experts():
    def objective(logits):
        routing, stats = mj.route(
            logits, mj.RouterConfig.preset("deepseek_v3"), bias=jnp.zeros(256)
        )
        return (routing.weights**2).sum() + stats.aux_loss

    logits = jax.ShapeDtypeStruct((4, 4096, 256), jnp.float32)
    assert temporaries(jax.grad(objective), logits) < 8 * logits.size * 4 * 0.7
