"""The expert exchange against a dense loop over experts on one device."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import moe_jax as mj
from moe_jax.sharding import Layout
from moe_jax.sharding.dispatch import Round, schedule_all_to_all
from tests.helpers import assert_close, normal, randomized, temporaries
from tests.sharding.common import compiled_collectives, mesh_of

X, COTANGENT = normal(0, 8, 24, 16), normal(1, 8, 24, 16)


def layer(k, experts=16, **options):
    config = mj.RouterConfig(experts, k, zero_experts=2)
    return randomized(lambda rngs: mj.MoE(16, 8, config, shared_experts=1, rngs=rngs, **options))


@jax.jit
def output_and_grads(moe, x, replay):
    y, pull_back = jax.vjp(jax.checkpoint(lambda moe, x: moe(x, replay=replay)[0]), moe, x)
    return y, pull_back(jnp.asarray(COTANGENT, y.dtype))


def routings(k):
    random = np.random.default_rng(0)
    even = np.argsort(random.random((8, 24, 18)))[..., :k]
    one_shard_skewed = np.concatenate([np.broadcast_to(np.arange(k), (1, 24, k)), even[1:]])
    yield from (even, one_shard_skewed, np.where(random.random(even.shape) < 0.5, even, -1))
    for same in (np.arange(k), 15 - 3 * np.arange(k), np.full(k, -1)):
        yield np.broadcast_to(same, even.shape)


@pytest.mark.parametrize(
    ("mesh", "k", "exchange"),
    [
        ("expert=8", 2, "all-to-all"),
        ("expert=8", 3, "all-to-all"),
        ("expert=8", 4, "all-gather"),
        ("expert=4 tensor=2", 1, "all-to-all"),
        ("data=2 expert=4", 1, "all-to-all"),
        ("fsdp=2 expert=2 tensor=2", 2, "all-gather"),
    ],
)
def test_no_routing_loses_a_token(mesh, k, exchange):
    reference, moe = layer(k, implementation="reference"), layer(k)
    for replay in routings(k):
        expected = output_and_grads(reference, X, replay)
        with mesh_of(mesh)[0]:
            y, (grads, dx) = output_and_grads(moe, X, replay)
        assert_close(jax.tree.leaves((y, grads, dx)), jax.tree.leaves(expected))
    with mesh_of(mesh)[0]:
        kinds = {sent.kind for sent in compiled_collectives(lambda moe, x: moe(x)[0], moe, X)}
    assert ("all-to-all" in kinds) == (exchange == "all-to-all")
    assert exchange in kinds


def test_bfloat16_under_replay():
    moe, replay = layer(2, dtype=jnp.bfloat16), next(routings(2))
    expected = output_and_grads(moe, X, replay)
    with mesh_of("fsdp=2 expert=2 tensor=2")[0]:
        assert_close(output_and_grads(moe, X, replay), expected, 2e-2)


def test_the_shared_expert_is_added_once():
    moe = randomized(lambda rngs: mj.MoE(16, 8, mj.RouterConfig(4, 2), shared_experts=1, rngs=rngs))
    moe.experts.down[...] *= 0
    expected = moe.shared(X)[0]
    with mesh_of("expert=2 context=2 tensor=2")[0]:
        assert_close(moe(X)[0], expected)


def temporaries_on(devices):
    """Four experts and 512 tokens per device."""
    with jax.set_mesh(mj.make_mesh(expert=devices)):
        config = mj.RouterConfig(4 * devices, 2, expert_loss=0.01)
        moe = randomized(lambda rngs: mj.MoE(128, 128, config, rngs=rngs))
        moe = jax.device_put(moe, mj.weight_shardings(moe))
        x = jax.device_put(normal(0, devices, 512, 128), jax.P("expert"))

        def loss(moe, x):
            y, stats = moe(x)
            return (y**2).sum() + stats.aux_loss

        return temporaries(jax.grad(loss, (0, 1)), moe, x)


def test_memory_stays_flat_from_8_to_32_devices():
    program = (
        f"from {__name__} import *; mj.simulate_devices(32); "
        "print(temporaries_on(8), temporaries_on(32))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], timeout=200)
    small, large = map(int, output.split())
    assert large <= 1.5 * small


def test_weights_outside_the_experts_are_split_over_the_expert_axis_too():
    with mesh_of("fsdp=2 expert=4")[0]:
        moe = mj.MoE(16, 8, mj.RouterConfig(4, 2), shared_experts=1, rngs=nnx.Rngs(0))
        for weight in jax.tree.leaves(nnx.state(moe, nnx.Param)):
            assert weight.addressable_data(0).size == weight.size // 8
        # A width that only `fsdp` divides is still accepted.
        moe = mj.MoE(6, 8, mj.RouterConfig(4, 2), rngs=nnx.Rngs(0))
        assert moe.router.kernel[...].addressable_data(0).shape == (3, 4)


@pytest.mark.parametrize("k", [2, 4])
def test_on_an_accelerator_no_row_is_scattered(k):
    device = AbstractDevice(device_kind="TPU v5p", num_cores=1, platform="tpu")
    mesh = AbstractMesh((8,), ("expert",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        moe = jax.eval_shape(lambda: mj.MoE(384, 128, mj.RouterConfig(16, k), rngs=nnx.Rngs(0)))
        gradient = jax.grad(lambda moe, x: moe(x)[0].var(), (0, 1))
        text = str(jax.make_jaxpr(gradient)(moe, jax.ShapeDtypeStruct((8, 512, 384), jnp.float32)))
    assert "pallas_call" in text
    assert not re.search(r",384\]\S* = scatter", text)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3), st.floats(0, 4))
def test_each_assignment_travels_once_and_no_round_overflows(seed, k, skew):
    random = np.random.default_rng(seed)
    experts = np.argsort(random.random((200, 18)) + skew * random.random(18))[:, :k] - 1
    layout = Layout(jax.sharding.AbstractMesh((8,), ("expert",)), expert=("expert",))
    plan, rounds = jax.device_get(schedule_all_to_all(jnp.asarray(experts), Round(2, 0), layout))
    assert ((plan.turn >= 0) == ((experts >= 0) & (experts < 16))).all()
    assert rounds == plan.turn.max() + 1
    for index in range(rounds):
        token, choice = np.nonzero(plan.turn == index)
        row, device = plan.slot[token, choice], experts[token, choice] // 2
        assert (row // (plan.slots // 8) == device).all()
        assert np.bincount(device).max() <= plan.room // 8
        carries = ~plan.shares_slot[token, choice]
        assert len(set(row)) == len(set(zip(row, token, strict=True))) == carries.sum()
        assert index or len(set(row)) == len(set(zip(device, token, strict=True)))
