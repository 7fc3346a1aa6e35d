"""Packing, decoding, meshes and batch invariance, for every kind of recurrent layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.errors import InputError
from tests.helpers import GROUPED, assert_close, normal, randomized, tiny_model, value_and_grads
from tests.rl import agreement

SIZES = {"num_heads": 4, "key_dim": 5, "value_dim": 3}
CONFIGS = {
    "gated_deltanet": mj.GatedDeltaNetConfig(num_key_heads=2, **SIZES),
    "kda": mj.KDAConfig(decay_limit=2.0, **SIZES),
    "mamba2": mj.Mamba2Config(bias=True, **SIZES),
}
X = normal(0, 1, 45, 16)
every_kind = pytest.mark.parametrize("kind", CONFIGS)


@functools.cache
def layer(kind, **options):
    """With a slow decay, so that a token's result depends on all before it."""
    result = randomized(lambda rngs: CONFIGS[kind].build(16, **options, rngs=rngs))
    result.decay.step_bias[...] -= 3
    return result


@functools.cache
def alone(kind):
    return np.asarray(layer(kind, implementation="reference")(X)[0][0])


@every_kind
def test_packed_equals_alone_at_every_offset(kind):
    """Row r holds r pad tokens, a document of r + 1, one of 45, and padding."""
    rows, ids = np.full((18, 83, 16), np.nan, np.float32), np.zeros((18, 83), int)
    for r in range(18):
        ids[r, r : 2 * r + 46] = [1] * (r + 1) + [2] * 45
        rows[r, ids[r] != 0] = np.concatenate([X[0, : r + 1], X[0]])
    packed = np.asarray(layer(kind)(rows, ids)[0])
    for r in range(18):
        assert_close(packed[r, ids[r] != 0], np.concatenate([alone(kind)[: r + 1], alone(kind)]))


@every_kind
def test_decoding_equals_the_full_pass_wherever_padding_stands(kind):
    real = np.random.default_rng(0).random((3, 45)) < [[1], [0.7], [0.2]]
    rows = np.where(real[..., None], X[0, real.cumsum(1) - 1], np.nan)
    cache, outputs = layer(kind).init_cache(3, 1, jnp.float32), []
    for part in np.split(np.arange(45), [1, 2, 22, 23, 43, 44]):
        y, cache = layer(kind).decode(rows[:, part], cache, real[:, part])
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1)[real], alone(kind)[(real.cumsum(1) - 1)[real]])
    assert cache.length.tolist() == real.sum(1).tolist()


@pytest.mark.parametrize(
    ("kind", "sizes", "zigzag", "length"),
    [
        ("gated_deltanet", {"context": 2, "tensor": 4}, True, 37),
        ("mamba2", {"context": 2, "tensor": 2, "expert": 2}, True, 7),  # Pieces under the halo.
    ],
)
def test_a_mesh_gives_the_outputs_and_gradients_of_one_device(kind, sizes, zigzag, length):
    x, index = normal(1, 3, length, 16), np.arange(length)
    ids = np.stack([index >= 0, 1 + (index > length // 3), (index > 1) * (1 + index // 5)])
    model = layer(kind, axes=mj.Axes(zigzag=zigzag))
    mj.add_lora(model := nnx.clone(model), mj.LoRAConfig(2), rngs=nnx.Rngs(0))

    def run():
        return value_and_grads(lambda model, x: model(x, ids)[0], model, x)

    expected = run()
    assert expected[1][0].value.adapter.right[...].any()
    with jax.set_mesh(mj.make_mesh(**sizes)):
        assert_close(run(), expected)


@pytest.mark.parametrize(("kind", "sizes"), [("gated_deltanet", {})])
def test_batch_invariant_decoding_gives_the_bits_of_training(kind, sizes):
    dense = {"router": None, "d_dense": 8, "num_layers": 1}
    config = dataclasses.replace(GROUPED, attention=CONFIGS[kind], **dense)
    model = tiny_model(config, batch_invariant=True)
    _, rollouts = agreement.sample(model, [20, 3], 9)
    with jax.set_mesh(mj.make_mesh(**sizes) if sizes else None):
        trained = np.where(rollouts.is_sampled, agreement.packed(model, rollouts), 0)
    agreement.assert_same_bits(trained, rollouts.logprobs)


def test_heads_start_with_the_published_range_of_decays():
    decay = mj.Mamba2(8, mj.Mamba2Config(num_heads=500, value_dim=1), rngs=nnx.Rngs(0)).decay
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(np.quantile(decay.rate, quartiles), np.linspace(1, 16, 5), atol=1)
    steps = np.log10(decay.step(jnp.zeros(500)))
    np.testing.assert_allclose(np.quantile(steps, quartiles), np.linspace(-3, -1, 5), atol=0.15)


def test_sizes_that_cannot_work_are_named():
    with pytest.raises(InputError, match="num_key_heads"):
        mj.GatedDeltaNetConfig(num_heads=4, num_key_heads=3)
    with pytest.raises(InputError, match="max_step"):
        mj.Mamba2Config(num_heads=4, min_step=1, max_step=0.5)
    with jax.set_mesh(mj.make_mesh(tensor=8)), pytest.raises(InputError, match="num_heads"):
        mj.KDA(16, CONFIGS["kda"], rngs=nnx.Rngs(0))
