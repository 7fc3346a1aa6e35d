"""What one optimizer step does to the losses and to the expert bias."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.data.packing.corpus import Batch
from moe_jax.layers.layer import Init
from moe_jax.train.config import TrainConfig
from moe_jax.train.gradients import loss_and_gradients
from moe_jax.train.models import _for_one_call
from moe_jax.train.optimizer import make_optimizer
from moe_jax.train.run_folder.checkpoints import Checkpoints
from moe_jax.train.step import initial_state, make_step
from tests.helpers import GROUPED, assert_close, normal, random_tokens, tiny_model
from tests.train.common import bits

SEGMENTS = np.array([[1] * 12, [1] * 5 + [2] * 7, [0] * 8 + [1] * 4, [1] * 3 + [0] * 9], np.int32)
BATCH = Batch(random_tokens(0, 4, 12), SEGMENTS)
PLAN = TrainConfig(steps=1, batch_size=4, seq_len=12, learning_rate=0.1, weight_decay=1)


def model_with(**changes):
    router = dataclasses.replace(GROUPED.router, **changes)
    config = dataclasses.replace(GROUPED, router=router, num_layers=2)
    return jax.tree.map(jnp.array, tiny_model(config, remat=False))  # The step uses it up.


def bias_of(model):
    return np.array(model.layers.period[0].ffn.router.bias[...])


def test_per_token_and_per_sequence_losses_do_not_grow_with_accumulation():
    model = model_with(loss_scope="sequence", expert_loss=1.0, z_loss=0.1)
    measure = jax.jit(loss_and_gradients, static_argnums=3)
    whole, *split = (
        measure(model, BATCH, 0, dataclasses.replace(PLAN, accumulation=n)) for n in (1, 2, 4)
    )
    assert_close(split, [whole, whole])


@pytest.mark.parametrize("clip_norm", [0.5, 100.0])
def test_clipping_is_optaxs_with_the_norm_given_or_not(clip_norm):
    grads = {"kernel": normal(0, 3, 4), "gain": normal(1, 4)}
    clipped, _ = optax.clip_by_global_norm(clip_norm).update(grads, optax.EmptyState())
    config = dataclasses.replace(PLAN, clip_norm=clip_norm, beta1=0.0)
    for norm in (None, optax.tree.norm(grads)):
        optimizer = make_optimizer(config, grad_norm=norm)
        _, state = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
        assert_close(optax.tree.get(state, "mu"), clipped, 1e-6)


def test_weights_drawn_by_quickly_compiled_code_have_the_usual_bits(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    quick, usual = _for_one_call(), {"xla_backend_optimization_level": 3}
    draw = jax.jit(lambda key: Init(nnx.Rngs(key)).matrix((48, 40))[...]).lower(jax.random.key(0))
    found, expected = (draw.compile(options)(jax.random.key(3)) for options in (quick, usual))
    assert quick.keys() == usual.keys()
    assert bits(found) == bits(expected)


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_only_its_rule_moves_the_bias_and_a_checkpoint_keeps_it(rate, tmp_path):
    model = model_with(bias_rate=rate)
    before = bias_of(model)
    assert before.all()  # Or weight decay would have nothing to shrink.
    state, metrics = make_step(PLAN)(initial_state(model, PLAN), BATCH, np.int32(0))
    counts = np.asarray(metrics["counts"])
    moves = np.float32(rate * np.sign(counts.mean(1, keepdims=True) - counts))
    np.testing.assert_array_equal(bias_of(state.model), before + moves)

    Checkpoints(tmp_path, model.config).save(1, model=state.model)
    like = jax.eval_shape(lambda: mj.Decoder(model.config, rngs=nnx.Rngs(0)))
    restored = Checkpoints(tmp_path, model.config).restore("model", like)
    assert bits(bias_of(restored)) == bits(before + moves)
