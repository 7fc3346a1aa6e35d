"""Every router on a mesh against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.routing.capacity import among_smallest, ordered_bits
from moe_jax.routing.presets import PRESETS
from tests.helpers import assert_close, normal, randomized
from tests.sharding.common import SEGMENTS, TOKENS, mesh_of

X = normal(0, 3, 37, 16)
LOSSES = {"expert_loss": 0.1, "z_loss": 0.01, "orthogonal_loss": 0.1}
GROUP_LOSSES = LOSSES | {"groups": mj.Groups(4, 2), "device_loss": 0.1, "comm_loss": 0.1}
OPTIONS = {
    **{
        scope: GROUP_LOSSES | {"loss_scope": scope}
        for scope in ("batch", "micro_batch", "sequence")
    },
    **{name: LOSSES | {"select": name} for name in ("hash", "fixed", "sinkhorn", "gumbel")},
    **{
        priority: LOSSES | {"capacity": mj.Capacity(0.6, priority=priority)}
        for priority in ("weight", "position", "choice", "random")
    },
    **{
        rule: {"score": "sigmoid", "bias_update": rule}
        for rule in ("quantile", "micro_batch_quantile")
    },
    "float8": {"gate_dtype": "float8", "jitter": 0.2},
    "float64": {"gate_dtype": "float64", "score": "tanh", "normalize": False},
}
CONFIGS = {name: mj.RouterConfig(8, 2, **options) for name, options in OPTIONS.items()} | {
    name: mj.RouterConfig.preset(
        name,
        num_experts=16,
        top_k=min(preset["top_k"], 3),
        zero_experts=min(preset.get("zero_experts", 0), 8),
    )
    for name, preset in PRESETS.items()
}


@jax.jit
def measure(router, x, segment_ids):
    graph, params, rest = nnx.split(router, nnx.Param, ...)

    def loss(params, x):
        routing, stats = nnx.merge(graph, params, rest)(
            x, segment_ids=segment_ids, token_ids=TOKENS, key=jax.random.key(0)
        )
        total = (routing.weights * normal(1, *routing.weights.shape)).mean() + stats.aux_loss
        return total, (routing, stats)

    return jax.value_and_grad(loss, (0, 1), has_aux=True)(params, x)


@pytest.mark.parametrize("name", CONFIGS)
def test_choices_stats_and_gradients(name):
    router = randomized(lambda rngs: mj.Router(16, CONFIGS[name], rngs=rngs))
    expected = measure(router, X, SEGMENTS)
    with mesh_of("fsdp=2 context=2 tensor=2")[0]:
        assert_close(measure(router, X, SEGMENTS), expected)


def test_documents_that_are_whole_rows():
    router = randomized(lambda rngs: mj.Router(16, CONFIGS["sequence"], rngs=rngs))
    expected = measure(router, X, None)
    with mesh_of("data=2 context=4")[0]:
        assert_close(measure(router, X, None), expected)


def test_the_radix_selection_agrees_with_a_sort():
    random = np.random.default_rng(0)
    values = random.choice([-np.inf, -2.5, -1e-30, -0.0, 0.0, 1e-30, 1, 1 + 1e-7, np.inf], 500)
    groups, room = random.integers(-1, 5, 500), np.array([0, 1, 40, 77, 500], np.int32)
    keys = [ordered_bits(jnp.asarray(values)), jnp.arange(500, dtype=jnp.uint32)]
    expected = np.zeros(500, bool)
    for group, size in enumerate(room):
        members = np.flatnonzero(groups == group)
        expected[members[np.argsort(values[members], stable=True)[:size]]] = True
    assert (among_smallest(keys, jnp.asarray(groups), jnp.asarray(room), ()) == expected).all()
