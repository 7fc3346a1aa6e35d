import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive

import moe_jax as mj
from moe_jax.invariance import batch_invariantly, stage, without_invariance
from moe_jax.kernels.matmuls import einsum
from tests.helpers import assert_close, normal, value_and_grads


def strict(function, *args):
    return jax.jit(lambda *args: batch_invariantly(lambda: function(*args)))(*args)


@settings(max_examples=8)
@given(
    st.sampled_from(["td,df->tf", "td,fd->tf", "tgd,gdf->tgf", "tgd,fgd->tgf", "tgd,tfd->tgf"]),
    st.tuples(*[st.integers(1, 40)] * 2, st.integers(1, 3), st.integers(1, 300)),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_a_token_has_the_same_bits_alone(spec, sizes, dtype):
    size, names = dict(zip("tfgd", sizes, strict=True)), spec[: spec.index("-")].split(",")
    a, b = (jnp.asarray(normal(i, *map(size.get, name)), dtype) for i, name in enumerate(names))

    def function(a, b):
        y = einsum(spec, a, b)
        return jax.nn.softmax(y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1) + 1)

    together = strict(function, a, b)
    alone = strict(function, a[-1:], b[-1:] if "t" in names[1] else b)
    np.testing.assert_array_equal(alone, together[-1:])
    assert_close(together, function(a, b))


def test_no_rounding_is_skipped():
    x, y = normal(0, 1000), normal(1, 1000)
    np.testing.assert_array_equal(strict(lambda x, y: x * y + x, x, y), x * y + x)
    np.testing.assert_array_equal(strict(lambda x, y: x * y * 1 + x, x, y), x * y + x)
    narrow = strict(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), x)
    np.testing.assert_array_equal(narrow, x.astype(jnp.bfloat16).astype(np.float32))


def test_a_stage_keeps_loops_branches_and_gradients():
    def function(x):
        total, sums = lax.scan(lambda c, row: (c * x[0] + row, c.sum()), x[1], x, reverse=True)
        return lax.cond(sums[0] > 0, jnp.sin, jnp.cos, total) + sums[1]

    x = normal(0, 3, 5)
    staged = value_and_grads(lambda x: stage(function, x, invariant=True), x)
    assert_close(staged, value_and_grads(function, x))


@pytest.mark.parametrize("gate_dtype", ["input", "float64", "float8"])
def test_every_gate(gate_dtype):
    def logits(x, kernel):
        return mj.router_logits(x, kernel, mj.RouterConfig(4, 2, gate_dtype=gate_dtype))

    operands = normal(0, 2, 9, 16), normal(1, 16, 4)
    assert_close(strict(logits, *operands), logits(*operands))


NOVEL = Primitive("novel")
NOVEL.def_abstract_eval(lambda x: x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jnp.cumsum, "cumsum"),
        (jnp.arctan, "atan"),  # On a CPU, a vector and a lone element get different bits.
        (NOVEL.bind, "novel"),
        (lambda x: jax.jit(NOVEL.bind)(x).argmax(), "novel"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, [0]), "reduce"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME"), "reduce_window_sum"),
        (lambda x: jnp.linalg.eigh(x)[0], "eigh"),
        (lambda x: jnp.fft.rfft(x).real, "fft"),
        (lambda x: jax.pure_callback(np.argsort, x.argsort(), x), "pure_callback"),
    ],
)
def test_an_operation_whose_bits_are_not_known_to_be_fixed_is_refused(function, name):
    with pytest.raises(mj.InputError, match=f"cannot fix the bits of {name} "):
        strict(function, normal(0, 4, 4))


def test_what_cannot_round_passes():
    def function(x):
        x = checkpoint_name(jnp.sort(x, axis=1), "sorted")
        return x[:, ::-1].clip(-1, 1), (x > 0).cumsum(1), without_invariance(lambda: x.cumsum(1))

    x = normal(0, 4, 4)
    assert_close(strict(function, x), function(x), tolerance=1e-6)


@pytest.mark.parametrize("function", [jnp.log2, lax.erf_inv])
def test_an_element_has_the_same_bits_alone(function):
    x = np.random.default_rng(0).random(67, np.float32)
    alone = jax.jit(lambda x: batch_invariantly(lambda: function(x)))
    np.testing.assert_array_equal(strict(function, x), [alone(one[None])[0] for one in x])
