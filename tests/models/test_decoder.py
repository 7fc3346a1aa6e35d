import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.models.names import named_leaves
from moe_jax.models.stack import find_period
from moe_jax.train.config.load import load_config
from moe_jax.train.models import abstract_model, count_parameters
from tests.helpers import GROUPED, V4, assert_close, random_tokens, tiny_model

TOKENS = random_tokens(0, 1, 40)


@pytest.mark.parametrize("config", [GROUPED, V4], ids=["grouped", "v4"])
def test_packed_documents_match_each_one_alone(config):
    model = tiny_model(config)
    segment_ids = np.repeat([[0, 1, 2, 0]], [3, 17, 17, 3], axis=1)
    packed, packed_stats = model(np.where(segment_ids, TOKENS, -100), segment_ids)
    alone, stats = model(TOKENS[0, 3:37].reshape(2, 17))
    assert_close(packed[0, 3:37], alone.reshape(34, -1))
    assert_close((packed_stats.counts, packed_stats.aux_loss), (stats.counts, stats.aux_loss))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("a", (1, 0)),
        ("aaaa", (0, 1)),
        ("wwc" + "hs" * 20, (3, 2)),
        ("aaab", (4, 0)),
        ("ababa", (1, 2)),
    ],
)
def test_find_period(layers, expected):
    assert find_period(layers) == expected


def test_the_program_does_not_grow_with_depth():
    def lines(num_layers):
        config = dataclasses.replace(GROUPED, num_layers=num_layers)
        model = nnx.eval_shape(lambda: mj.Decoder(config, rngs=nnx.Rngs(0)))
        return jax.jit(lambda m: m(TOKENS)).lower(model).as_text().count("\n")

    assert lines(48) == lines(4)


def test_each_bias_moves_by_its_own_layers_counts():
    router = dataclasses.replace(GROUPED.router, bias_rate=0.5)
    config = dataclasses.replace(
        GROUPED,
        router=router,
        num_layers=6,
        dense_layers=(3, 5),
        d_dense=8,
        hash_layers=1,
        mtp=True,
    )

    def biases(model):
        leaves = named_leaves(nnx.state(model, mj.ExpertBias), config)
        pairs = (zip(leaf.names, leaf.leaf.reshape(-1, 4), strict=True) for leaf in leaves)
        return {
            name.removesuffix(".ffn.router.bias"): bias for pair in pairs for name, bias in pair
        }

    model = nnx.clone(tiny_model(config))
    before, (_, stats) = biases(model), mj.lm_loss(model, TOKENS)
    model.update_bias(stats)
    rows = {"layers.1": 1, "layers.2": 2, "layers.4": 3, "mtp.block": 4}
    moves = 0.5 * np.sign(stats.counts.mean(1, keepdims=True) - stats.counts)
    assert_close(biases(model), {name: before[name] + moves[row] for name, row in rows.items()})


@pytest.mark.parametrize("config", [GROUPED, V4], ids=["grouped", "v4"])
def test_bfloat16_stays_near_float32(config):
    low = mj.lm_loss(tiny_model(config, dtype=jnp.bfloat16), TOKENS)[0]
    assert low.dtype == jnp.float32
    assert_close(low, mj.lm_loss(tiny_model(config), TOKENS)[0], 1e-2)


@pytest.mark.parametrize("bad", [61, -1, 2**32 + 1])
def test_ids_outside_the_vocabulary_are_refused(bad):
    with pytest.raises(mj.InputError, match=rf"tokens must lie in \[0, 61\), got {bad}"):
        tiny_model()([[1, bad]])


def test_under_jit_such_ids_give_nan():
    logits = jax.jit(lambda tokens: tiny_model()(tokens)[0])(np.array([[1, 61], [1, -1]]))
    assert np.isnan(logits[:, 1]).all()


@pytest.mark.parametrize(("name", "published"), [("v4_flash", 284e9), ("v4_pro", 1.6e12)])
def test_published_sizes(name, published):
    model = abstract_model(load_config(name)[0])
    parameters = count_parameters(model) - count_parameters(model.mtp)
    assert parameters == pytest.approx(published, rel=0.002 if name == "v4_flash" else 0.02)


def test_importing_starts_no_back_end_and_no_trainer():
    program = (
        "import sys, moe_jax; from jax._src import xla_bridge;"
        "assert not xla_bridge.backends_are_initialized();"
        "assert not {'orbax.checkpoint', 'tokenizers', 'typer', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
