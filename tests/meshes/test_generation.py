"""Continuous batching with every kind of cache, under tensor parallelism, against a full pass."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import assert_close, randomized
from tests.hf import v41
from tests.meshes.test_pipeline import DSA, HYBRID, QWEN3, V4
from tests.rl.agreement import assert_same_bits
from tests.sharding.common import sharded
from tests.sharding.test_generation import PROMPTS, rollouts

replace = dataclasses.replace
SMALL = replace(QWEN3, num_layers=3)
SIZES = {"num_heads": 4, "key_dim": 4, "value_dim": 4}
MODELS = {
    "gqa": replace(SMALL, head_bias=True, moe_biases=True),
    "mla": replace(
        SMALL,
        block="shortcut",
        dense_layers=(),
        attention=mj.LatentAttentionConfig(num_heads=4, kv_rank=8, head_dim=4, rope_dim=4),
    ),
    "dsa": DSA,
    "v4": V4,
    "v41": v41.SMALL,
    "gated_deltanet": HYBRID,
    "mamba2": replace(
        HYBRID, num_layers=2, recurrent=mj.Mamba2Config(**SIZES), attention_cycle=("mamba2",)
    ),
    "kda": replace(HYBRID, num_layers=2, recurrent=mj.KDAConfig(**SIZES), attention_cycle=("kda",)),
}


def model_of(name, **options):
    return randomized(lambda rngs: mj.Decoder(MODELS[name], **options, rngs=rngs))


def assert_as_in_a_full_pass(model, output):
    batch = mj.join_rollouts(PROMPTS, output)
    model.eval()
    logits, stats = model(batch.tokens, batch.segment_ids, record=True)
    logprobs = np.asarray(jax.nn.log_softmax(logits))[:, :-1]
    assert_close(batch.logprobs, logprobs.max(-1) * batch.is_sampled)
    jax.tree.map(np.testing.assert_array_equal, output.selections, stats.selections)


@pytest.mark.parametrize("name", MODELS)
def test_every_cache(name):
    model = model_of(name)
    with jax.set_mesh(mj.make_mesh(expert=2, tensor=2)):
        output = jax.device_get(rollouts(sharded(model)))
    assert_as_in_a_full_pass(model, output)


def test_more_devices_than_key_heads_with_quantised_weights_and_adapters():
    model = model_of("gqa")
    lora = mj.LoRAConfig(2, targets=("attention", "experts", "head"), quantize="int8")
    mj.add_lora(model, lora, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.LoRAParam)))
    with jax.set_mesh(mj.make_mesh(pipeline=2, tensor=4)):
        output = jax.device_get(rollouts(sharded(model)))
    assert_as_in_a_full_pass(model, output)


def test_bits_do_not_depend_on_the_schedule():
    options = {"max_new_tokens": 64, "stop_tokens": [3, 4], "temperature": 1.0, "top_p": 0.9}
    with jax.set_mesh(mj.make_mesh(fsdp=2, tensor=2)):
        model = sharded(model_of("gqa", dtype="bfloat16", batch_invariant=True))
        few, many = (
            mj.generate(model, PROMPTS * 2, key=jax.random.key(0), batch_size=size, **options)
            for size in (4, 16)
        )
        batch = mj.join_rollouts(PROMPTS * 2, few)
        model.eval()
        trained = mj.token_logprobs(model, batch.tokens, batch.segment_ids)
    jax.tree.map(assert_same_bits, few, many)
    assert_same_bits(np.asarray(trained) * batch.is_sampled, batch.logprobs)
