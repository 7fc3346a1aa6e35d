"""Which routers `batch_invariant=True` takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import moe_jax as mj
from moe_jax.routing import require_per_token
from moe_jax.routing.presets import PRESETS
from moe_jax.routing.selectors import SELECTORS
from tests.helpers import normal

POOLING = {
    "a mean": lambda c: c.scores - 1e-6 * c.scores.mean((0, 1)),
    "a mean of each row": lambda c: c.scores - lax.stop_gradient(c.scores.mean(1, keepdims=True)),
    "a running sum": lambda c: c.scores - c.scores.cumsum(1),
    "the token before": lambda c: c.scores + jnp.roll(c.scores, 1, axis=1),
    "a shift": lambda c: lax.pad(c.scores, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]),
    "the first row": lambda c: c.scores + c.scores[:1],
    "reversed rows": lambda c: c.scores[::-1],
    "a rank": lambda c: c.scores.reshape(-1, 4).argsort(0).reshape(c.scores.shape),
    "counts": lambda c: c.scores - jnp.bincount(c.scores.argmax(-1).ravel(), length=4),
    "a lookup": lambda c: c.scores[c.token_ids[..., None], 0, 0] + c.scores,
    "a window": lambda c: lax.reduce_window(c.scores, 0.0, lax.max, (1, 2, 1), (1,) * 3, "SAME"),
    "a loop": lambda c: lax.scan(lambda sum, row: (sum + row, sum), 0 * c.scores[0], c.scores)[1],
    "a count of places": lambda c: c.scores * jnp.arange(c.scores.shape[1])[:, None],
    "a table of places": lambda c: c.scores * np.arange(c.scores.shape[1])[:, None],
    "the place": lambda c: c.scores * c.documents.number[..., None],
    "in training": lambda c: c.scores / c.scores.sum(0) if c.train else c.scores,
}
ALONE = {
    "noise": lambda c: c.keys + c.uniform(4),
    "flat": lambda c: jax.nn.log_softmax(c.logits.reshape(-1, 4)).reshape(c.logits.shape),
    "vmap": lambda c: jax.vmap(jax.vmap(lambda x: x - x.mean()))(c.scores),
    "along experts": lambda c: jnp.take_along_axis(c.scores.cumsum(-1), c.scores.argsort(), -1),
    "a table of ids": lambda c: jnp.eye(4)[c.token_ids % 4] @ jnp.ones((4, 4)) + c.scores,
    "a barred expert": lambda c: c.scores.at[..., 0].set(0) * c.real[..., None],
}


def router(keys):
    return mj.RouterConfig(4, 2, select=lambda candidates: lax.top_k(keys(candidates), 2)[1])


@pytest.mark.parametrize("name", POOLING)
def test_a_selection_that_sees_other_tokens_is_refused(name):
    with pytest.raises(mj.InputError, match="one token alone"):
        require_per_token(router(POOLING[name]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"score": lambda logits: jax.nn.softmax(logits, axis=1)}, "reduce_max across tokens"),
        ({"select": "sinkhorn"}, "select='sinkhorn' it pools over tokens"),
        ({"select": "expert_choice"}, "pools over tokens"),
        ({"select": mj.Selector(SELECTORS["sinkhorn"].choose)}, "it has a reduce_sum across"),
        ({"select": "fixed"}, "reads a token's place"),
        ({"capacity": mj.Capacity()}, "a capacity"),
    ],
)
def test_the_cause_is_named(options, cause):
    with pytest.raises(mj.InputError, match=cause):
        require_per_token(mj.RouterConfig(4, 2, **options))


@pytest.mark.parametrize("name", ALONE)
def test_a_selection_that_is_taken_chooses_alike_in_a_shorter_batch(name):
    with jax.set_mesh(mj.make_mesh(expert=2, data=4)):
        require_per_token(config := router(ALONE[name]))
    logits, ids = normal(0, 2, 9, 4), np.arange(18).reshape(2, 9)
    whole, part = (
        mj.route(logits[cut], config, token_ids=ids[cut], key=jax.random.key(0))[0].experts
        for cut in (np.s_[:], np.s_[:1, :3])
    )
    np.testing.assert_array_equal(part, whole[:1, :3])


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"expert_choice"}))
def test_published_token_choice_routers_are_taken_unless_they_have_a_capacity(name):
    require_per_token(mj.RouterConfig.preset(name, capacity=None))
