import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.bench.problems import CausalAttention
from moe_jax.bench.tolerance import WrongResultError, require_close, worst_error
from tests.helpers import assert_close, normal


@pytest.fixture(scope="module")
def attention():
    """XLA's result in bfloat16, and the reference's in float32."""
    problem = CausalAttention(2048, heads=1, kv_heads=1, width=32, packed=False)
    floats, integers = problem.operands("bfloat16")
    exact = jax.tree.map(lambda x: x.astype("float32"), floats)
    call = jax.jit(problem.call, static_argnums=0)
    results = call("xla", floats, integers), call("reference", exact, integers)
    return [np.array(x, np.float32) for x in results]


def test_rounding_passes(attention):
    assert require_close(*attention, "bfloat16") < 1e-2


def test_a_wrong_tile_that_one_bound_for_the_array_would_miss(attention):
    actual, expected = attention[0].copy(), attention[1]
    actual[0, -8:] *= 0.75  # As if its last block of keys were left out of the sum.
    assert_close(actual, expected, 2e-2)
    with pytest.raises(WrongResultError, match="result has an error"):
        require_close(actual, expected, "bfloat16")


@given(tile=st.integers(0, 255), fault=st.sampled_from(["zero", "stale", "nan"]))
def test_any_tile_that_is_lost_is_found(attention, tile, fault):
    actual, expected = attention[0].copy(), attention[1]
    stale = np.roll(actual, 8, axis=1)
    rows = slice(8 * tile, 8 * tile + 8)
    actual[0, rows] = {"zero": 0, "stale": stale[0, rows], "nan": np.nan}[fault]
    assert worst_error(actual, expected) > 0.2


def test_an_empty_experts_gradient_must_stay_empty():
    expected = normal(0, 2, 512, 8) * np.array([1, 0], np.float32)[:, None, None]
    actual = expected.copy()
    actual[1, -8:] = 1e-3
    assert worst_error(expected, expected) == 0
    assert worst_error(actual, expected) > 0.2


def test_indices_and_shapes_must_be_equal():
    indices = np.arange(1000, 1008)
    assert (
        require_close({"a": indices, "b": np.zeros(3)}, {"a": indices, "b": np.zeros(3)}, "f4") == 0
    )
    assert worst_error(indices + (indices == 1003), indices) == np.inf
    assert worst_error(np.ones((1, 4)), np.ones((2, 4))) == np.inf
