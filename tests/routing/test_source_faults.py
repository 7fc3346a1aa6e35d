"""Faults of MindSpeed-LLM and Megatron core 0.12 (m), of PaddleNLP (p) and of both (mp).

Each test sets the flags that show one fault there, and checks the right behaviour here.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moe_jax as mj
from tests.helpers import assert_close, normal
from tests.routing.common import (
    KEY,
    LOGITS,
    counts,
    expert_loss,
    gradient,
    pick,
    shares,
    sigmoid,
    softmax,
    top,
)

IDS = np.arange(24).reshape(2, 12)
BIAS = normal(5, 8)
HASHED = {"n_hash_layers": 1, "layer_number": 1}
BIASED = {"moe_router_enable_expert_bias": True}
SEQUENCE_LOSS = {"seq_aux": True, "moe_aux_loss_coeff": 1.0}
GROUPED = {"moe_router_num_groups": 2, "moe_router_group_topk": 2}
ALL_PREFER_0_THEN_1 = np.arange(8, 0, -1, dtype=np.float32) + 0.1 * LOGITS


def megatron(kind, score="softmax", **flags):
    flags = {"num_experts": 8, "moe_router_topk": 2, **flags}
    flags |= {"moe_router_load_balancing_type": kind, "moe_router_score_function": score}
    return mj.RouterConfig.from_megatron(flags)


def paddle(method="topkgating_nodrop", **flags):
    return mj.RouterConfig.from_paddle({"num_experts": 8, "method": method, **flags})


def per_row_loss(probabilities, experts):
    return np.mean([expert_loss(*row) for row in zip(probabilities, experts, strict=True)])


def test_m1_the_hash_uses_every_expert():
    _, stats = mj.route(LOGITS, megatron("none", "sqrtsoftplus", **HASHED), token_ids=IDS)
    assert_array_equal(stats.counts, [6] * 8)


def test_m2_each_token_is_hashed_by_its_own_id():
    table = top(normal(2, 24, 8))
    config = megatron("none", "sqrtsoftplus", **HASHED)
    routing, _ = mj.route(LOGITS, config, token_ids=IDS, hash_table=table)
    assert_array_equal(routing.experts, table[IDS])


def test_m3_the_hash_works_with_any_score_and_with_capacity():
    config = megatron("none", "sigmoid", moe_expert_capacity_factor=1.0, **HASHED)
    routing, _ = mj.route(LOGITS, config, token_ids=0 * IDS)
    assert_array_equal(counts(routing.experts), [6, 6, 0, 0, 0, 0, 0, 0])


def test_m4_the_sequence_loss_counts_selections():
    _, stats = mj.route(LOGITS[:1], megatron("none", **SEQUENCE_LOSS))
    assert_close(stats.aux_loss, expert_loss(softmax(LOGITS[0]), top(LOGITS[0])))


def test_m5_the_sequence_loss_keeps_sequences_apart():
    _, stats = mj.route(LOGITS, megatron("none", **SEQUENCE_LOSS))
    assert_close(stats.aux_loss, per_row_loss(softmax(LOGITS), top(LOGITS)))


def test_m6_the_bias_stays_out_of_the_probabilities():
    _, stats = mj.route(LOGITS, megatron("none", "sigmoid", **SEQUENCE_LOSS, **BIASED), bias=BIAS)
    scores = sigmoid(LOGITS)
    assert_close(stats.aux_loss, per_row_loss(shares(scores), top(scores + BIAS)))


@pytest.mark.parametrize(("seq_aux", "axis"), [(True, 0), (False, 0), (False, 1)])
def test_m7_parts_of_a_batch_give_the_global_loss(seq_aux, axis):
    coefficients = {"moe_aux_loss_coeff": 1.0, "moe_comm_aux_loss_coeff": 1.0}
    config = megatron("group_limited_greedy", seq_aux=seq_aux, **GROUPED, **coefficients)
    first, second = (mj.route(part, config)[1] for part in np.split(LOGITS, 2, axis))
    assert_close((first + second).aux_loss, mj.route(LOGITS, config)[1].aux_loss)


def test_m8_group_limited_greedy_takes_any_batch_and_zero_experts():
    sizes = {"num_experts": 6, "num_zero_experts": 2}
    config = megatron("group_limited_greedy", moe_aux_loss_coeff=1.0, **sizes, **GROUPED)
    assert_close(mj.route(LOGITS, config)[1].aux_loss, expert_loss(softmax(LOGITS), top(LOGITS)))


@pytest.mark.parametrize("kind", ["group_limited_greedy", "aux_loss"])
def test_m9_the_scale_survives_normalising(kind):
    config = megatron(kind, norm_topk_prob=True, moe_router_topk_scaling_factor=2.5, **GROUPED)
    assert_close(mj.route(LOGITS, config)[0].weights.sum(-1), np.full((2, 12), 2.5))


def test_m10_a_fully_dropped_token_weighs_zero():
    config = megatron(
        "aux_loss",
        norm_topk_prob=True,
        moe_expert_capacity_factor=1.0,
        moe_token_drop_policy="position",
    )
    assert not mj.route(ALL_PREFER_0_THEN_1, config)[0].weights[1].any()
    assert not gradient(config, ALL_PREFER_0_THEN_1)[1].any()


def test_m11_the_all_layers_loss_has_a_gradient():
    config = megatron("aux_loss", use_global_aux_loss=True, moe_aux_loss_coeff=1.0)
    layers = jax.vmap(lambda logits: mj.route(logits[None], config)[1])
    loss, grads = jax.value_and_grad(lambda logits: layers(logits).aux_loss)(LOGITS)
    assert_close(loss, 2 * expert_loss(softmax(LOGITS), top(LOGITS)))
    assert np.all(grads != 0)


def test_m12_softmax_routing_reads_the_bias():
    routing, _ = mj.route(LOGITS, megatron("aux_loss", **BIASED), bias=BIAS)
    assert_array_equal(routing.experts, top(softmax(LOGITS) + BIAS))


def test_m13_fixed_experts_get_their_own_weights():
    routing, _ = mj.route(LOGITS, megatron("aux_loss", fix_router=True))
    experts = np.arange(48).reshape(2, 12, 2) % 8
    assert_array_equal(routing.experts, experts)
    assert_close(routing.weights, softmax(pick(LOGITS, experts)))


@pytest.mark.parametrize(
    ("score", "scores"),
    [("sigmoid", sigmoid(LOGITS)), ("sqrtsoftplus", np.sqrt(np.logaddexp(0, LOGITS)))],
)
def test_m14_probabilities_are_normalised_for_one_choice(score, scores):
    config = megatron("aux_loss", score, moe_router_topk=1, moe_aux_loss_coeff=1.0)
    assert_close(mj.route(LOGITS, config)[1].aux_loss, expert_loss(shares(scores), top(scores, 1)))


def test_m15_counts_come_before_the_drop():
    dropping = {"moe_expert_capacity_factor": 0.5, "moe_pad_expert_input_to_capacity": True}
    _, stats = mj.route(LOGITS, megatron("seq_aux_loss", moe_aux_loss_coeff=1.0, **dropping))
    assert stats.dropped > 0
    assert_array_equal(stats.counts, counts(top(LOGITS)))
    assert_close(stats.aux_loss, per_row_loss(softmax(LOGITS), top(LOGITS)))


def test_m16_a_capacity_above_the_token_count_drops_nothing():
    routing, _ = mj.route(LOGITS, megatron("aux_loss", moe_expert_capacity_factor=1e12))
    assert_array_equal(routing.experts, top(LOGITS))


def test_m17_extreme_logits_stay_finite():
    sinkhorn = megatron("sinkhorn")
    assert_array_equal(*(mj.route(z, sinkhorn)[0].experts for z in (LOGITS + 100, LOGITS)))
    assert np.isfinite(gradient(megatron("none", "sqrtsoftplus"), LOGITS - 120)).all()


@pytest.mark.parametrize(
    "config",
    [
        megatron(
            "aux_loss",
            moe_router_topk=1,
            moe_expert_capacity_factor=1.0,
            moe_token_drop_policy="position",
        ),
        paddle("top1gating", use_rts=False),
    ],
)
def test_mp1_position_keeps_the_earliest_tokens(config):
    assert_array_equal(
        mj.route(ALL_PREFER_0_THEN_1, config)[0].experts.ravel(), [0] * 3 + [-1] * 21
    )


def test_mp2_evaluation_draws_no_noise():
    for method, quiet in (("top1gating", "use_rts"), ("top2gating", "top2_2nd_expert_sampling")):
        routing, _ = mj.route(LOGITS, paddle(method), key=KEY, train=False)
        assert_array_equal(
            routing.dense(), mj.route(LOGITS, paddle(method, **{quiet: False}))[0].dense()
        )
    jittered = megatron("aux_loss", moe_input_jitter_eps=0.5)
    assert_array_equal(mj.router_logits(LOGITS, np.eye(8), jittered, key=KEY, train=False), LOGITS)


def test_p1_excluded_groups_lose_to_negative_keys():
    config = paddle(scoring_func="tanh", topk_method="group_limited_greedy", n_group=2)
    logits = -np.array([[[3, 2, 4, 5, 1, 9, 8, 7]]], np.float32) / 10
    assert_array_equal(mj.route(logits, config)[0].experts, [[[4, 7]]])


def test_p2_the_bias_stays_out_of_the_weights():
    routing, _ = mj.route(LOGITS, paddle(scoring_func="sigmoid", topk_method="noaux_tc"), bias=BIAS)
    assert_close(routing.weights, pick(sigmoid(LOGITS), top(sigmoid(LOGITS) + BIAS)))


def test_p3_a_single_choice_is_weighted_by_its_score():
    config = paddle("top1gating", drop_tokens=False)
    assert_close(mj.route(LOGITS, config)[0].weights[..., 0], softmax(LOGITS).max(-1))
    assert np.all(gradient(config) != 0)
    zero_scores = paddle("top1gating", drop_tokens=False, scoring_func="relu")
    assert not mj.route(-np.abs(LOGITS), zero_scores)[0].weights.any()


def test_p4_weight_priority_keeps_the_largest_weights():
    dropless = np.asarray(mj.route(LOGITS, paddle())[0].dense()).reshape(24, 8)
    kept = mj.route(LOGITS, paddle("topkgating", capacity_factor=0.5))[0].dense().reshape(24, 8)
    assert_close(kept, np.where(dropless >= np.sort(dropless, 0)[-3], dropless, 0))


@pytest.mark.parametrize("method", ["topkgating", "topkgating_nodrop", "top2gating"])
def test_p5_the_z_loss_reads_clean_logits(method):
    _, stats = mj.route(LOGITS, paddle(method, z_loss_coeff=1.0), key=KEY)
    assert_close(stats.aux_loss, np.mean(np.log(np.exp(LOGITS).sum(-1)) ** 2))


def test_p6_rsample_moves_only_the_selection():
    config = paddle("top1gating", noisy_gate_policy="RSample", drop_tokens=False)
    routing, _ = mj.route(LOGITS, config, key=KEY)
    assert np.any(routing.experts != top(LOGITS, 1))
    assert_close(routing.weights, pick(softmax(LOGITS), routing.experts))


def test_p7_the_loss_does_not_vanish_as_all_logits_fall():
    _, stats = mj.route(LOGITS - 20, paddle(scoring_func="sigmoid", aux_loss_coeff=0.5))
    assert_close(stats.aux_loss, expert_loss(softmax(LOGITS), top(LOGITS)))


@pytest.mark.parametrize("method", ["topkgating", "top2gating"])
def test_p8_the_capacity_formula(method):
    config = paddle(method, capacity_factor=2.0, eval_capacity_factor=3.0)
    routings = (mj.route(normal(0, 1, 15, 8), config, key=KEY, train=t)[0] for t in (True, False))
    assert [routing.capacity for routing in routings] == [8, 12]


def test_p9_masked_tokens_do_not_dilute_the_loss():
    _, stats = mj.route(LOGITS, paddle(aux_loss_coeff=0.5), segment_ids=IDS < 12)
    assert_close(stats.aux_loss, expert_loss(softmax(LOGITS[0]), top(LOGITS[0])))


def test_p10_a_negative_sum_is_not_clamped():
    config = paddle("topkgating", scoring_func="tanh", norm_topk_prob=True, drop_tokens=False)
    scores = np.tanh(-np.abs(LOGITS))
    assert_close(mj.route(-np.abs(LOGITS), config)[0].weights, shares(pick(scores, top(scores))))
