"""V4 and Qwen3 on 8 devices against one."""

import dataclasses
import functools
import math
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.data.packing.corpus import Batch
from moe_jax.models.names import named_leaves
from moe_jax.train.config import TrainConfig
from moe_jax.train.step import initial_state, make_step
from tests import helpers
from tests.helpers import (
    assert_close,
    loss_and_grads,
    random_tokens,
    randomized,
)
from tests.sharding.common import SEGMENTS, TOKENS, compiled_collectives, mesh_of, sharded

QWEN3 = dataclasses.replace(
    helpers.GROUPED,
    attention=mj.AttentionConfig(num_heads=8, num_kv_heads=2, head_dim=4, qk_norm=True),
    router=mj.RouterConfig.preset("qwen3", num_experts=8, top_k=2, expert_loss=0.1, jitter=0.05),
    d_expert=8,
    dense_layers=(0,),
    d_dense=24,
)
V4 = dataclasses.replace(
    helpers.V4,
    vocab_size=64,
    attention=dataclasses.replace(helpers.COMPRESSED, num_heads=8, output_groups=8, query_rank=16),
    router=dataclasses.replace(helpers.V4.router, num_experts=8),
    d_expert=8,
)
BOTH = pytest.mark.parametrize("config", [QWEN3, V4], ids=["qwen3", "v4"])
MESHES = [
    *(f"{axis}=8" for axis in ("data", "fsdp", "expert", "context", "tensor")),
    "context=8 zigzag",
    "fsdp=2 expert=2 tensor=2",
    "expert=2 context=2 tensor=2 zigzag",
]


def on_mesh(function, config, description):
    if description is None:
        return jax.device_get(function(randomized(lambda rngs: mj.Decoder(config, rngs=rngs))))
    context, axes = mesh_of(description)
    with context:
        model = randomized(lambda rngs: mj.Decoder(config, axes=axes, rngs=rngs))
        return jax.device_get(function(sharded(model)))


@functools.cache
def on_one_device(function, config):
    return on_mesh(function, config, None)


def assert_as_on_one_device(function, config, description):
    assert_close(on_mesh(function, config, description), on_one_device(function, config))


@jax.jit
def loss_stats_and_gradients(model):
    options = {"loss_mask": TOKENS % 5, "key": jax.random.key(0)}
    return loss_and_grads(model, TOKENS, SEGMENTS, **options)


def three_clipped_steps(model):
    """With momentum in place of Adam, which hides a gradient's scale and magnifies its noise."""
    config = TrainConfig(
        steps=3, batch_size=6, seq_len=37, accumulation=2, learning_rate=1, clip_norm=0.1
    )
    sgd = optax.chain(optax.clip_by_global_norm(config.clip_norm), optax.sgd(1, momentum=0.9))
    with mock.patch("moe_jax.train.step.make_optimizer", return_value=sgd):
        state, step, log = initial_state(model, config), make_step(config), []
    for done in range(3):
        batch = Batch(random_tokens(done, 6, 37), np.concatenate([SEGMENTS, SEGMENTS[:, ::-1]]))
        state, metrics = step(state, batch, np.int32(done))
        assert metrics["grad_norm"] > 2 * config.clip_norm
        log.append((metrics["loss"], metrics["grad_norm"]))
    assert step._cache_size() == 1
    return log, nnx.state(state.model)


def logits_and_generation(model):
    prompts = [[1, 2, 3], [4], list(range(20))]
    new = mj.generate(model, prompts, max_new_tokens=6, temperature=1.0, key=jax.random.key(0))
    model.eval()
    return model(TOKENS[:, :32])[0], mj.token_logprobs(model, TOKENS, SEGMENTS), new


@pytest.mark.parametrize("mesh", MESHES)
@BOTH
def test_loss_stats_and_gradients(config, mesh):
    assert_as_on_one_device(loss_stats_and_gradients, config, mesh)


@pytest.mark.parametrize("mesh", ["expert=8", "fsdp=2 context=2 tensor=2 zigzag"])
@BOTH
def test_three_clipped_steps_with_accumulation(config, mesh):
    assert_as_on_one_device(three_clipped_steps, config, mesh)


@BOTH
def test_logits_and_generation(config):
    assert_as_on_one_device(logits_and_generation, config, MESHES[-1])


@pytest.mark.parametrize("mesh", ["expert=8", "context=8", "context=8 zigzag"])
@BOTH
def test_no_collective_carries_a_whole_sequence_of_activations(config, mesh):
    """Only keys and values, or compressed entries, are whole on a device."""
    config, length = dataclasses.replace(config, d_model=64, num_layers=2), 1024
    context, axes = mesh_of(mesh)
    with context:
        model = sharded(randomized(lambda rngs: mj.Decoder(config, axes=axes, rngs=rngs)))
        tokens = random_tokens(0, 8 if "expert" in mesh else 1, length)
        step = functools.partial(loss_and_grads, key=jax.random.key(0))
        sent = compiled_collectives(step, model, tokens, tokens // 30)
    gathered = [one.size for one in sent if one.kind == "all-gather"]
    if "expert" in mesh:  # That axis also splits the other weights, each smaller than the batch.
        weights = {math.prod(leaf.shape) for leaf in named_leaves(model, config)}
        assert max(gathered) < tokens.size
        gathered = [size for size in gathered if size not in weights]
    per_token = 0 if "expert" in mesh else 8 / 4 if config.attention.kind != "grouped" else 2 * 4
    assert max(gathered, default=0) == per_token * tokens.size
    assert max(one.size for one in sent) < tokens.size * config.d_model / 2
