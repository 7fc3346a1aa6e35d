"""Expert choice against a sort in NumPy. `tests/sharding/test_routers.py` has it on a mesh too."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.documents import find_documents
from moe_jax.routing import route_tokens
from tests.helpers import normal
from tests.routing.common import LOGITS, gradient, pick, softmax, top

CONFIG = mj.RouterConfig.preset("expert_choice", num_experts=8)
REAL = np.arange(12) < np.array([[12], [7]])


def taken(scores, real, top_k=2):
    """[..., experts]: whether the expert takes the token."""
    tokens, scores = np.flatnonzero(real), scores.reshape(real.size, -1)
    mask, room = np.zeros(scores.shape, bool), -(-top_k * len(tokens) // scores.shape[1])
    for expert, column in enumerate(scores.T):
        mask[tokens[top(column[tokens], room)], expert] = True
    return mask.reshape(*real.shape, -1)


@pytest.mark.parametrize("real", [REAL, REAL & (np.arange(12) == 9), REAL & False])
@pytest.mark.parametrize("logits", [LOGITS, LOGITS[:, [0, 1, 2] * 4], 0 * LOGITS])
def test_each_expert_takes_its_best_real_tokens_and_the_earliest_of_equals(logits, real):
    routing, stats = jax.device_get(mj.route(logits, CONFIG, segment_ids=real))
    mask = taken(softmax(logits), real)
    np.testing.assert_array_equal(routing.experts, np.where(mask, np.arange(8), -1))
    np.testing.assert_allclose(routing.weights, mask * softmax(logits), rtol=1e-5)
    np.testing.assert_array_equal(stats.counts, mask.sum((0, 1)))
    assert (routing.capacity, stats.dropped) == (6, 0)


def test_the_gradient_is_that_of_the_taken_scores():
    scores = softmax(LOGITS)
    cotangent = taken(scores, REAL) * normal(1, *LOGITS.shape)
    expected = scores * (cotangent - (cotangent * scores).sum(-1, keepdims=True))
    chex.assert_trees_all_close(gradient(CONFIG, segment_ids=REAL), expected, atol=1e-6)


def test_outside_training_a_token_chooses_alone():
    routing, _ = jax.device_get(mj.route(LOGITS, CONFIG, train=False))
    np.testing.assert_array_equal(routing.experts, top(LOGITS))
    np.testing.assert_allclose(routing.weights, pick(softmax(LOGITS), top(LOGITS)), rtol=1e-5)
    np.testing.assert_array_equal(routing.selected[..., 2:], np.full((2, 12, 6), -1))
    assert routing.capacity is None


def test_a_replayed_token_may_have_no_expert_and_only_an_empty_sequence_is_a_gap():
    replay = np.full((2, 12, 8), -1)
    replay[0, :9, 0] = 3  # More than an expert would take.
    documents = find_documents(None, (2, 12))
    routing, _ = jax.jit(
        lambda: route_tokens(CONFIG, LOGITS, documents, replay=replay, fill_gaps=True)
    )()
    live = np.where(taken(softmax(LOGITS), REAL | True), np.arange(8), -1)
    np.testing.assert_array_equal(routing.experts, [replay[0], live[1]])
    assert routing.capacity is None


def test_a_layer_on_a_mesh_equals_a_dense_sum_and_gathers_no_scores():
    moe, x = mj.MoE(16, 8, CONFIG, rngs=nnx.Rngs(0)), normal(0, 2, 4, 16)[:, [0, 1, 2, 3] * 3]
    scores = softmax(np.asarray(x @ moe.router.kernel[...]))
    gate, up, down = (getattr(moe.experts, name)[...] for name in ("gate", "up", "down"))
    hidden = jax.nn.silu(jnp.einsum("bsd,edh->bseh", x, gate)) * jnp.einsum("bsd,edh->bseh", x, up)
    expected = jnp.einsum("bse,bseh,ehd->bsd", taken(scores, REAL) * scores, hidden, down)
    with jax.set_mesh(mj.make_mesh(expert=2, context=2, data=1)):
        y = jax.jit(lambda moe: moe(x, segment_ids=REAL)[0])(moe)
        router = jax.jit(lambda moe: moe.router(x, segment_ids=REAL)[1].counts).lower(moe)
    chex.assert_trees_all_close(y, expected, atol=1e-5)
    gathered = re.findall(r"all_gather.*-> tensor<(.*)>", router.as_text())
    assert set(gathered) <= {"16x8xf32"}  # The router's matrix.
