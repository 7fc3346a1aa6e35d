"""What users build on: their own routings and selectors, sums of stats, ranks and strict modes."""

import contextlib
import dataclasses
import runpy
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.documents import find_documents
from moe_jax.routing import count_routing
from moe_jax.routing.selectors import SELECTORS
from tests.helpers import normal
from tests.routing.common import KEY, LOGITS, counts, softmax, top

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


def test_a_selector_says_what_it_reads():
    def lowest(candidates):
        return jax.lax.top_k(-candidates.scores, 2)[1]

    bare, record = (
        mj.RouterConfig(8, 2, select=select)
        for select in (lowest, mj.Selector(lowest, reads="scores"))
    )
    assert bare.draws_noise
    assert not record.draws_noise
    np.testing.assert_array_equal(mj.route(LOGITS, record)[0].experts, top(-LOGITS))
    with pytest.raises(mj.InputError, match="reads no bias"):
        dataclasses.replace(record, bias_update="sign")


@pytest.mark.parametrize("select", SELECTORS)
def test_a_key_is_needed_exactly_where_the_config_says_so(select):
    config = mj.RouterConfig(8, 2, select=select)
    refusal = pytest.raises(mj.InputError, match="pass key=")
    with refusal if config.draws_noise else contextlib.nullcontext():
        jax.eval_shape(lambda: mj.route(LOGITS, config, token_ids=EXPERTS[..., 0]))


@pytest.mark.parametrize(("tokens", "batch"), [((), (1, 1)), ((6,), (1, 6)), ((2, 2, 3), (4, 3))])
def test_any_rank_is_a_batch_of_sequences(tokens, batch):
    config = mj.RouterConfig(4, 2, jitter=0.1, expert_loss=1.0, loss_scope="sequence")

    @jax.jit
    def run(x, segment_ids):
        options = {"segment_ids": segment_ids, "key": KEY}
        logits = mj.router_logits(x, normal(1, 5, 4), config, **options)
        routing, stats = mj.route(logits, config, **options)
        return (routing, routing.dense(), routing.combine(2)), stats

    x, segment_ids = normal(0, *batch, 5), np.arange(1, np.prod(batch) + 1).reshape(batch) % 5
    views, stats = run(x, segment_ids)
    expected = jax.tree.map(lambda x: np.reshape(x, tokens + x.shape[2:]), views), stats
    chex.assert_trees_all_equal(run(x.reshape(*tokens, 5), segment_ids.reshape(tokens)), expected)


@pytest.mark.parametrize("spec", [("a",), ("a", "b"), (None, "a", "b")])
def test_tokens_of_any_rank_keep_their_explicit_sharding(spec):
    config = mj.RouterConfig(4, 2, jitter=0.1)

    def run(x, segment_ids):
        logits = mj.router_logits(x, np.ones((5, 4)), config, segment_ids=segment_ids, key=KEY)
        return mj.route(logits, config, segment_ids=segment_ids)[0].weights

    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
        tokens = (4,) * len(spec)
        inputs = jax.device_put((np.ones((*tokens, 5)), np.ones(tokens, int)), jax.P(*spec))
        assert jax.eval_shape(run, *inputs).sharding.spec == jax.P(*spec, None)


STRICT = {
    name: mj.RouterConfig.preset(name)
    for name in ("switch", "deepseek_v4", "phi_moe", "expert_choice")
} | {
    "fp8": mj.RouterConfig(8, 2, gate_dtype="float8", bias_update="quantile", orthogonal_loss=1.0),
    "fp64": mj.RouterConfig(8, 1, gate_dtype="float64", bias_update="micro_batch_quantile"),
    "sinkhorn": mj.RouterConfig(8, 2, select="sinkhorn", score="gelu", gate_dtype="input"),
}


@pytest.mark.parametrize("name", STRICT)
def test_strict_promotion_is_no_obstacle(name):
    config, options = STRICT[name], {"segment_ids": EXPERTS[..., 0], "key": KEY}

    def objective(x, kernel):
        logits = mj.router_logits(x, kernel, config, **options)
        routing, stats = mj.route(logits, config, kernel=kernel, **options)
        views = routing.dense(), routing.slots(), routing.combine(2), routing.dispatch(2)
        health = stats.overload, stats.idle_experts, stats.entropy, stats.dropped_share
        bias = mj.next_expert_bias(kernel[0], sum([stats, stats]))
        return views[0].sum() + stats.aux_loss, (views, health, bias, stats.losses(stats.totals))

    inputs = LOGITS.astype(jnp.bfloat16), normal(0, 8, config.total_experts)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        grads, _ = jax.eval_shape(jax.grad(objective, (0, 1), has_aux=True), *inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(grads, inputs)


def test_megatrons_deterministic_mode_changes_no_routing():
    flags = {"num_experts": 8, "moe_expert_capacity_factor": 1.0}
    read = mj.RouterConfig.from_megatron
    assert read(flags | {"deterministic_mode": True}) == read(flags)


def test_the_example_of_a_new_router():
    path = Path(__file__).parents[2] / "examples/new_router.py"
    assert len(path.read_text("utf-8").splitlines()) < 60
    example = runpy.run_path(str(path))
    scores = -np.sort(-softmax(np.asarray(example["x"] @ example["moe"].router.kernel[...])))
    needed = np.minimum((scores.cumsum(-1) < 0.5).sum(-1) + 1, 4)
    assert example["stats"].counts.sum() == needed.sum()
    assert len(np.unique(needed)) > 1
    assert example["grads"]["router"]["kernel"][...].any()
