"""What holds for every valid config."""

import chex
import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.routing.scores import SCORES
from moe_jax.routing.selectors import SELECTORS
from tests.helpers import normal
from tests.routing.common import KEY, counts


@st.composite
def configs(draw):
    def one_of(*options):
        return draw(st.sampled_from(options))

    select, score, top_k = one_of(*SELECTORS, "top_k"), one_of(*SCORES), one_of(1, 2, 4)
    if select == "sparsemixer":
        score, top_k = "softmax", 2
    groups = one_of(None, mj.Groups(2, 1), mj.Groups(4, 2, 2)) if select == "top_k" else None
    priority = one_of("weight", "position", "choice", "random")
    balance, zero_experts = 0.0 if SCORES[score].signed else 0.1, one_of(0, 2)
    return mj.RouterConfig(
        8 - zero_experts,
        top_k,
        zero_experts=zero_experts,
        score=score,
        select=select,
        groups=groups,
        normalize=draw(st.booleans()),
        capacity=one_of(None, mj.Capacity(one_of(0.3, 1.0), priority=priority)),
        normalize_after_drop=draw(st.booleans()),
        expert_loss=balance,
        device_loss=balance * bool(groups),
        comm_loss=balance * bool(groups),
        z_loss=0.01,
        loss_scope=one_of("batch", "micro_batch", "sequence", "all_layers"),
        count_first_choice_only=draw(st.booleans()) and select != "expert_choice",
        bias_update=one_of(None, "sign") if select == "top_k" else None,
    )


@settings(max_examples=50)
@given(configs(), st.integers(0, 1000))
def test_invariants(config, seed):
    random = np.random.default_rng(seed)
    segment_ids = random.integers(0, 3, (3, 10))
    real, token_ids = segment_ids != 0, random.integers(0, 99, (3, 10))
    bias = normal(seed, 8) if config.bias_update else None

    @jax.jit
    def run(logits):
        def objective(logits):
            inputs = {"bias": bias, "token_ids": token_ids, "segment_ids": segment_ids}
            routing, stats = mj.route(logits, config, key=KEY, **inputs)
            return (routing.dense() * normal(1, 3, 10, 8)).sum() + stats.aux_loss, (routing, stats)

        return jax.grad(objective, has_aux=True)(logits)

    for scale, shift in (
        (1, 0),
        (0, 0),
        (100, 0),
        (1e4, 0),
        (1, -60),
        (1, -90),
        (1, -1e3),
        (1, 1e3),
    ):
        logits = normal(seed, 3, 10, 8) * scale + shift
        grads, (routing, stats) = result = jax.device_get(run(logits))
        chex.assert_tree_all_finite(result)

        for experts in routing.experts.reshape(30, -1):
            assert counts(experts).max() <= 1
        kept = counts(routing.experts)
        assert kept.max() <= (routing.capacity or 30)
        assignments = real.sum() * config.top_k
        if config.select == "expert_choice":
            assignments = 8 * np.ceil(assignments / 8)
        assert kept.sum() + stats.dropped == stats.counts.sum() == assignments

        assert (routing.experts[~real] == -1).all()
        assert not routing.weights[~real].any()
        assert not grads[~real].any()
        poisoned = run(np.where(real[..., None], logits, np.nan))
        chex.assert_trees_all_equal(poisoned, result)
