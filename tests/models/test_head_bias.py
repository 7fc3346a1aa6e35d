"""A head with a bias, which the loss adds chunk by chunk and a mesh splits with the vocabulary."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from tests.helpers import GROUPED, assert_close, loss_and_grads, random_tokens, tiny_model

CONFIG = dataclasses.replace(GROUPED, num_layers=1, router=None, d_dense=8, head_bias=True)


def test_the_bias_gradient_on_a_mesh_is_the_mean_error_of_the_probabilities():
    model, tokens = tiny_model(CONFIG, remat=False), random_tokens(0, 2, 8)
    probabilities = jax.nn.softmax(model(tokens)[0][:, :-1])
    expected = jnp.mean(probabilities - np.eye(61)[tokens[:, 1:]], (0, 1))
    with jax.set_mesh(mj.make_mesh(data=2, tensor=2)):
        _, grads = jax.jit(loss_and_grads)(
            jax.device_put(model, mj.weight_shardings(model)), tokens
        )
    assert_close(grads["head_bias"][...], expected)
