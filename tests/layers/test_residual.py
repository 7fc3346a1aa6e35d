import jax
import numpy as np

import moe_jax as mj
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import RMSNorm
from tests.helpers import normal, randomized


def test_equal_streams_give_their_idle_gates_a_true_gradient_and_not_noise():
    connection = randomized(lambda rngs: mj.HyperConnection(16, mj.HyperConfig(), rngs=rngs))
    norm = RMSNorm(16, Init(rngs=None))

    def objective(connection, x, cotangent):
        h, write = connection(np.ones((1, 1, 4, 1), np.float32) * x, norm)
        return (write(h) * cotangent).sum()

    x, cotangent, gradient = normal(0, 1, 50, 1, 16), normal(1, 1, 50, 4, 16), jax.grad(objective)
    found, nudged = (gradient(connection, x, cotangent * c).base[...] / c for c in (1, 1.1))
    read, mixing = slice(4), slice(8, None)
    for idle in (read, mixing):
        assert np.abs(found[idle]).max() < 1e-4 * np.abs(found).max()
        assert np.abs(found - nudged)[idle].max() < 1e-10 * np.abs(found).max()
