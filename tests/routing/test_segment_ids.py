"""Masks of another convention must not pass for `segment_ids`."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import GROUPED, normal, random_tokens, tiny_model

LOGITS, CONFIG = normal(0, 1, 4, 4), mj.RouterConfig(4, 2)


def weights(segment_ids):
    return mj.route(LOGITS, CONFIG, segment_ids=segment_ids)[0].weights


@pytest.mark.parametrize("as_array", [list, np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "ids",
    [
        [0, 0, 0, -np.inf],
        [0, 0, 0, -1e9],
        [0.0] * 4,
        [1, 1, 0.5, 0],
        [1, 1, 1, np.nan],
        [0, 0, 1, -1],
    ],
)
def test_they_are_refused(ids, as_array):
    with pytest.raises(mj.InputError, match="segment_ids must be 0 on padding"):
        weights(as_array([ids]))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, jnp.bfloat16])
def test_a_mask_of_ones_and_zeros_is_read(dtype):
    found = weights(np.array([[1, 1, 1, 0]], dtype))
    np.testing.assert_array_equal(found, weights(None).at[:, 3].set(0))


def test_under_jit_floats_are_refused_and_a_negative_id_gives_nan():
    with pytest.raises(mj.InputError, match="got float32"):
        jax.jit(weights)(np.zeros((1, 4), np.float32))
    found = jax.jit(weights)(np.array([[1, 1, 1, -1]]))
    np.testing.assert_array_equal(np.isnan(found).all(-1), [[False, False, False, True]])


def test_a_negative_id_under_jit_spoils_a_models_loss():
    model = tiny_model(dataclasses.replace(GROUPED, num_layers=1))
    loss = jax.jit(lambda ids: mj.lm_loss(model, random_tokens(0, 1, 4), ids)[0])
    assert np.isnan(loss(np.array([[0, 0, 1, -1]])))
    assert np.isfinite(loss(np.array([[1, 1, 2, 0]])))


@pytest.mark.parametrize("ids", [[[0, 0, 0, -np.inf]], [[0, 0, 1, -1]]])
def test_layers_and_models_refuse_them_too(ids):
    model, tokens = tiny_model(GROUPED), random_tokens(0, 1, 4)
    moe = nnx.eval_shape(lambda: mj.MoE(4, 4, CONFIG, rngs=nnx.Rngs(0)))
    for call in (partial(moe, LOGITS), partial(model, tokens), partial(mj.lm_loss, model, tokens)):
        with pytest.raises(mj.InputError, match="segment_ids must be 0 on padding"):
            call(segment_ids=ids)
