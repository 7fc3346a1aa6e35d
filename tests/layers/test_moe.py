import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.kernels.grouped_matmul.schedule import make_schedule
from moe_jax.routing.presets import PRESETS
from tests.helpers import assert_close, normal, randomized, value_and_grads

X = normal(0, 2, 9, 16)


def layer(config, **options):
    return randomized(lambda rngs: mj.MoE(16, 12, config, **options, rngs=rngs))


def swiglu(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def test_routed_shared_and_zero_experts_against_a_dense_sum():
    def dense(moe, x):
        weights = mj.route(x @ moe.router.kernel[...], moe.router.config)[0].dense()
        shared = (part.kernel[...] for part in (moe.shared.gate, moe.shared.up, moe.shared.down))
        y = swiglu(x, *shared) + x * weights[..., 4:].sum(-1, keepdims=True)
        for e in range(4):
            matrices = moe.experts.gate[e], moe.experts.up[e], moe.experts.down[e]
            y += weights[..., e, None] * swiglu(x, *matrices)
        return y

    moe = layer(mj.RouterConfig(4, 3, zero_experts=2, scale=1.5), shared_experts=2)
    assert moe.shared.up.kernel.shape == (16, 24)
    assert_close(value_and_grads(lambda moe, x: moe(x)[0], moe, X), value_and_grads(dense, moe, X))


def test_zero_experts_get_no_matrices_and_no_rows():
    assert layer(mj.RouterConfig(4, 2, zero_experts=4)).experts.up.shape == (4, 16, 12)
    schedule = make_schedule(jnp.array([[4, 7], [5, 2]]), 4, 4, (8,))
    assert (schedule.sizes.sum(), schedule.first_visit[-1]) == (1, 1)


ROUTERS = {
    **{name: mj.RouterConfig.preset(name, num_experts=32, top_k=2) for name in PRESETS},
    "hash": mj.RouterConfig(8, 2, select="hash"),
    "fixed": mj.RouterConfig(8, 2, select="fixed", gate_dtype="float8"),
    "sinkhorn": mj.RouterConfig(8, 2, select="sinkhorn", orthogonal_loss=0.1),
    "quantile": mj.RouterConfig(8, 2, bias_update="quantile", gate_dtype="float64"),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_each_router_learns_and_padding_is_inert(name):
    moe, mask = layer(ROUTERS[name]), np.arange(9) < np.array([[9], [5]])

    @nnx.jit
    @nnx.value_and_grad
    def loss(moe, x):
        y, stats = moe(
            x, segment_ids=mask, token_ids=np.arange(18).reshape(2, 9), key=jax.random.key(0)
        )
        return (y * X).sum() + stats.aux_loss

    value, grads = loss(moe, X)
    assert grads["router"]["kernel"][...].any()
    assert_close(loss(moe, np.where(mask[..., None], X, np.nan)), (value, grads), 0)


def test_train_and_eval_modes():
    moe = layer(mj.RouterConfig(4, 2, jitter=0.2))
    with pytest.raises(mj.InputError, match="pass key="):
        moe(X)
    quiet = moe(X, train=False)[0]
    moe.eval()
    assert_close(moe(X)[0], quiet, 0)
    moe.train()
    assert not np.allclose(moe(X, key=jax.random.PRNGKey(0))[0], quiet)


def test_the_bias_stays_float32_and_is_no_parameter():
    config = mj.RouterConfig(4, 1, score="sigmoid", bias_update="sign")
    moe = layer(config, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    assert "bias" not in nnx.state(moe, nnx.Param)["router"]
    start = 7 + np.array([0, 0, 1e-3, 0], np.float32)
    moe.router.bias[...] = start
    y, stats = moe(0 * X)
    assert (y.dtype, stats.counts.tolist()) == (jnp.bfloat16, [0, 0, 18, 0])
    moe.update_bias(stats)
    np.testing.assert_array_equal(
        moe.router.bias[...], start + np.float32([1e-3, 1e-3, -1e-3, 1e-3])
    )


def test_a_wrong_width_is_named():
    with pytest.raises(mj.InputError, match=r"x must be \[\.\.\., 16\]"):
        layer(mj.RouterConfig(4, 2))(X[..., :15])
