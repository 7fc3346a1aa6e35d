"""`batch_invariant=True`. With XLA_FLAGS empty, the compiler optimises as it does for users."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import GROUPED, V4, assert_close, loss_and_grads, random_tokens, tiny_model
from tests.rl.agreement import assert_same_bits, differentiated, in_batch, packed, sample

QWEN3 = dataclasses.replace(GROUPED, num_layers=2, d_model=40)
SPARSE = dataclasses.replace(
    V4, num_layers=2, attention_cycle=("heavy", "sparse"), hash_layers=0, mtp=False
)
LATENT = dataclasses.replace(
    QWEN3,
    attention=mj.LatentAttentionConfig(num_heads=2, kv_rank=8, head_dim=4, rope_dim=4, value_dim=6),
    shared_experts=1,
    shared_gate=True,
)
WINDOWED = dataclasses.replace(
    QWEN3,
    attention=mj.AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=8, window=9, sink=True),
    moe_biases=True,
    embedding_scale=1.3,
    logit_scale=0.7,
)
CASES = {
    "qwen3-float32": (QWEN3, jnp.float32),
    "v4-bfloat16": (SPARSE, jnp.bfloat16),
    "latent-bfloat16": (LATENT, jnp.bfloat16),
    "windowed-float32": (WINDOWED, jnp.float32),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * ("qwen3" not in name)) for name in CASES]


def invariant(name):
    config, dtype = CASES[name]
    return tiny_model(config, dtype=dtype, batch_invariant=True)


def sampled(model):
    """Past a block of keys, with prefill in chunks."""
    return sample(model, [66, 9, 1], 13, prefill_chunk=32, record=True)


@pytest.mark.parametrize("name", NAMES)
def test_decoding_gives_the_bits_of_a_packed_row(name):
    _, rollouts = sampled(model := invariant(name))
    assert_same_bits(packed(model, rollouts) * rollouts.is_sampled, rollouts.logprobs)


@pytest.mark.parametrize("name", NAMES[:2])
def test_so_does_a_training_step(name):
    generation, rollouts = sampled(model := invariant(name))
    logprobs, _ = differentiated(model, *rollouts[:2], generation.selections)
    assert_same_bits(logprobs * rollouts.is_sampled, rollouts.logprobs)


@pytest.mark.parametrize("size", [1, 64])
def test_so_does_any_batch(size):
    _, rollouts = sampled(model := invariant("qwen3-float32"))
    assert_same_bits(in_batch(model, rollouts, size)[-13:], rollouts.logprobs[0, -13:])


@pytest.mark.slow
def test_hyper_connections_decode_one_token_at_a_time():
    config = dataclasses.replace(QWEN3, num_layers=1, hyper_connections=mj.HyperConfig())
    _, rollouts = sample(model := tiny_model(config, batch_invariant=True), [1], 60)
    assert_same_bits(mj.token_logprobs(model, rollouts.tokens), rollouts.logprobs)


def test_a_row_shorter_than_one_entrys_group():
    model, tokens = invariant("v4-bfloat16"), np.zeros((1, 3), int)
    assert jax.eval_shape(mj.token_logprobs, model, tokens).shape == (1, 2)


def test_without_the_mode_they_differ():
    _, rollouts = sampled(model := tiny_model(QWEN3))
    report = mj.measure_mismatch(
        rollouts.logprobs, packed(model, rollouts), mask=rollouts.is_sampled
    )
    assert report.unequal > 0
    assert report.largest_ratio < 1.0001


@pytest.mark.slow
def test_it_is_the_same_model():
    config = dataclasses.replace(SPARSE, num_layers=1, attention_cycle=("sparse",))
    batch = random_tokens(0, 2, 40), np.repeat([[1, 2, 2, 0], [1] * 4], 10, axis=1)
    results = (
        jax.jit(loss_and_grads)(tiny_model(config, batch_invariant=mode), *batch)
        for mode in (True, False)
    )
    assert_close(*results, tolerance=1e-4)


@pytest.mark.slow
def test_on_a_mesh_with_adapters():
    config = dataclasses.replace(QWEN3, num_layers=1)
    model = nnx.clone(tiny_model(config, dtype=jnp.bfloat16, batch_invariant=True))
    mj.add_lora(model, mj.LoRAConfig(2), rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    with jax.set_mesh(mj.make_mesh(expert=2, context=2, tensor=2)):
        _, rollouts = sampled(model)
        logprobs, _ = differentiated(model, *rollouts[:2])
    assert_same_bits(np.asarray(logprobs) * rollouts.is_sampled, rollouts.logprobs)


def least_used(candidates):
    return jax.lax.top_k(candidates.scores - candidates.scores.mean((0, 1)), 2)[1]


@pytest.mark.parametrize(
    ("router", "options", "cause"),
    [
        (mj.RouterConfig(4, 2, capacity=mj.Capacity(1.0)), {}, "one token alone"),
        (mj.RouterConfig(4, 2, select="fixed"), {}, "one token alone"),
        (mj.RouterConfig(4, 2, select=least_used), {}, "select='least_used' it has a reduce_sum"),
        (QWEN3.router, {"implementation": "tpu"}, "implementation='tpu'"),
    ],
)
def test_what_cannot_be_invariant_is_refused(router, options, cause):
    with pytest.raises(mj.InputError, match=cause):
        tiny_model(dataclasses.replace(QWEN3, router=router), batch_invariant=True, **options)
