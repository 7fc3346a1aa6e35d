"""The public operations under JAX's transformations, against their references."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.kernels.indexer import IndexInputs, Teacher, indexer_loss
from moe_jax.kernels.matmuls import project
from tests.helpers import assert_close, normal

TOKEN = np.arange(6)
CHOICES = np.random.default_rng(0).integers(-1, 3, (6, 2))


# Each maps tokens [6, 4] and a weight [3, 4, 4] to an array.
def experts(x, w, implementation):
    options = {"implementation": implementation}
    return mj.apply_experts(x, CHOICES, x[:, :2], mj.ExpertMatrices(w, w[::-1], w), **options)


def grouped_matmul(x, w, implementation):
    return mj.grouped_matmul(x, w, [2, 0, 3], implementation=implementation)


def heads(x, w):
    return jnp.einsum("td,hde->the", x, w.astype(x.dtype))[None]


def dense_attention(x, w, implementation):
    kv, span = x[None, :, None], mj.Span(0, TOKEN + 1)
    return mj.dense_attention(heads(x, w), kv, kv, span, implementation=implementation)


def sparse_attention(x, w, implementation):
    operands = heads(x, w), x[None], None, CHOICES[None]
    return mj.sparse_attention(*operands, implementation=implementation)


def kl_loss(x, w, implementation):
    index = IndexInputs(heads(x, w), x[None, :, :3].astype(jnp.float32), x[None])
    teacher = Teacher(normal(2, 1, 6, 2, 4), np.zeros((1, 6, 2), np.float32), normal(3, 1, 6, 4))
    options = {"target": "dense", "scale": 1.0, "implementation": implementation}
    span = mj.Span(0 * TOKEN[None], TOKEN[None] + 1)
    return indexer_loss(index, teacher, CHOICES[None], span, **options)


def projection(x, w, implementation):
    x, w = jnp.tile(x, (1, 16)), jnp.tile(w[0], (16, 1)) / 16  # As wide as a CPU's strips.
    return x.astype(jnp.float32) @ w if implementation == "reference" else project(x, w)


OPERATIONS = experts, grouped_matmul, dense_attention, sparse_attention, kl_loss, projection
X, W = normal(0, 6, 4), normal(1, 3, 4, 4) / 2


def scalar(operation, implementation, dtype=jnp.float32):
    def function(x, w):
        y = operation(x.astype(dtype), w, implementation)
        return jnp.sin(y.astype(jnp.float32) / 4).sum()

    return function


def squared_gradient(f):
    return lambda x, w: sum(jnp.square(g).sum() for g in jax.grad(f, (0, 1))(x, w))


MODES = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(squared_gradient(f), (0, 1)),
}
REFUSED = {
    experts: ("jvp", "jacfwd", "grad of grad"),
    dense_attention: ("jvp", "jacfwd", "grad of grad"),
    sparse_attention: ("jvp", "jacfwd"),
    kl_loss: ("grad of grad",),
}
on_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="other kernels run there")


@on_cpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_mode_is_right_or_names_the_reference(operation, mode):
    dtype, tolerance = (jnp.bfloat16, 3e-2) if operation is projection else (jnp.float32, 1e-4)
    fast = jax.jit(MODES[mode](scalar(operation, None, dtype)))
    reference = jax.jit(MODES[mode](scalar(operation, "reference")))
    if mode in REFUSED.get(operation, ()):
        with pytest.raises(mj.InputError, match='implementation="reference"'):
            fast(X, W)
        reference.lower(X, W)
    elif mode != "jvp":  # jacfwd is that, for a batch of tangents.
        assert_close(fast(X, W), reference(X, W), tolerance)


@on_cpu
@pytest.mark.parametrize(("implementation", "dtype"), [(None, jnp.bfloat16), ("tpu", jnp.float32)])
def test_a_second_derivative_is_never_silently_zero(implementation, dtype):
    with pytest.raises(mj.InputError, match='implementation="reference"'):
        jax.eval_shape(jax.hessian(scalar(experts, implementation, dtype)), X, W)


def test_forward_mode_is_refused_by_name_outside_jit_too():
    with pytest.raises(mj.InputError, match='implementation="reference"'):
        jax.jvp(scalar(dense_attention, None), (X, W), (X, W))


def over_devices(f, check_vma):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
    return jax.shard_map(lambda x, w: f(x[0], w)[None], mesh=mesh, check_vma=check_vma, **specs)


MAPS = {
    "vmap": partial(jax.vmap, in_axes=(0, None)),
    "pmap": partial(jax.pmap, in_axes=(0, None)),
    "shard_map": partial(over_devices, check_vma=True),
    "unchecked shard_map": partial(over_devices, check_vma=False),
}
XS = normal(4, 2, 6, 4)


@functools.cache
def one_by_one(operation):
    f = scalar(operation, "reference")
    return jax.jit(jax.value_and_grad(lambda xs, w: f(xs[0], w) + f(xs[1], w), (0, 1)))(XS, W)


@on_cpu
@pytest.mark.parametrize(
    ("operation", "name"),  # `pmap` is an unchecked `shard_map`, so one operation stands for all.
    [(x, name) for x in OPERATIONS for name in MAPS if name != "pmap" or x is experts],
)
def test_gradients_through_maps_under_strict_promotion(operation, name):
    mapped = MAPS[name](scalar(operation, None, jnp.bfloat16))
    gradient = jax.jit(jax.value_and_grad(lambda xs, w: mapped(xs, w).sum(), (0, 1)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = gradient(XS, W)
    assert_close(actual, one_by_one(operation), 4e-2)
