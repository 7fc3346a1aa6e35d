"""A CPU's products of a few rows, and attention that reads a cache where it lies."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.kernels.grouped_matmul import api
from moe_jax.kernels.in_place import Slots
from moe_jax.kernels.matmuls import project, project_transposed
from moe_jax.kernels.matvec import matvec, suits_matvec
from moe_jax.kernels.quantized import dequantized, quantize_matrix
from tests.helpers import assert_close, normal, temporaries, value_and_grads
from tests.kernels.test_experts import problem, reference

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's paths")
DTYPES = st.sampled_from([jnp.float32, jnp.bfloat16])


@settings(max_examples=15)
@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 40), DTYPES, DTYPES, st.integers(0, 2))
def test_matvec_is_a_matmul(rows, eighths, outputs, dtype, stored, nibbles):
    x = jnp.asarray(normal(0, rows, 8 * eighths), dtype)
    matrix = jnp.asarray(normal(1, 8 * eighths, outputs), jnp.float32 if nibbles else stored)
    matrix = quantize_matrix(matrix, 4 * nibbles) if nibbles else matrix
    values = matrix[...] if nibbles else matrix.astype(dtype)
    expected = np.asarray(x, np.float64) @ np.asarray(values, np.float64)
    assert_close(jax.jit(matvec)(x, matrix), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 1e-2)])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_projections_and_their_gradients(rows, dtype, tolerance):
    x, matrix = jnp.asarray(normal(0, rows, 256), dtype), jnp.asarray(normal(1, 256, 512), dtype)
    assert suits_matvec(rows, matrix.shape) == (rows < 40)
    expected = value_and_grads(jnp.matmul, x.astype(jnp.float32), matrix.astype(jnp.float32))
    for function in (project, lambda x, matrix: project_transposed(x, matrix.T)):
        assert_close(value_and_grads(function, x, matrix), expected, tolerance)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("loads", [[0, 2, 0, 0, 1, 0, 1], [0, 1, 2, 3, 4, 45, 5]])
def test_experts_with_a_few_rows_each(loads, bits):
    # The last id names no expert, and expert 0, which has no row, is all NaN.
    experts = np.random.default_rng(0).permutation(np.repeat([*range(6), -1], loads)).reshape(-1, 4)
    experts = experts[:10]
    x, weights, matrices = problem(*experts.shape, 6, 256, 256)
    matrices = jax.tree.map(lambda m: quantize_matrix(m, bits), matrices) if bits else matrices
    extras = mj.ExpertExtras(bias=mj.ExpertMatrices(*normal(5, 3, 6, 256)))

    def in_a_stack(x):
        return jnp.stack([x * 0, jnp.asarray(x).at[0].set(jnp.nan) if x.dtype.kind != "u" else x])

    stacks = jax.tree.map(in_a_stack, (matrices, extras))
    actual = mj.apply_experts(x, experts, weights, *stacks, layer=1)
    assert_close(actual, reference(x, experts, weights, dequantized(matrices), extras))


def test_an_accelerator_takes_only_the_chosen_experts_from_a_stack(monkeypatch):
    monkeypatch.setattr(api, "device_class", lambda: "gpu")
    monkeypatch.setattr(
        api, "run_chosen", lambda _, __, run, *operands, on_cpu: run(None, *operands)
    )
    experts, (x, weights, matrices) = np.array([[39, -1, 7], [7, 40, 0]]), problem(2, 3, 40, 64, 64)
    extras = mj.ExpertExtras(bias=mj.ExpertMatrices(*normal(5, 3, 40, 64)))
    stacks = jax.tree.map(lambda m: jnp.stack([m * 0, m]), (matrices, extras))
    apply = partial(mj.apply_experts, x, experts, weights, layer=-1)
    assert_close(apply(*stacks), reference(x, experts, weights, matrices, extras))
    assert temporaries(apply, *stacks) < matrices.up.nbytes


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("layers", [(), (1,), (3,)])
def test_few_tokens_copy_no_expert(layers, tokens):
    shape = jax.ShapeDtypeStruct
    matrices = mj.ExpertMatrices(*[shape((*layers, 8, 1024, 1024), jnp.bfloat16)] * 3)
    choices = shape((tokens, 2), jnp.int32), shape((tokens, 2), jnp.float32)
    apply = partial(mj.apply_experts, layer=0 if layers else None)
    assert temporaries(apply, shape((tokens, 1024), jnp.bfloat16), *choices, matrices) < 6 * 2**20


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2)])
@pytest.mark.parametrize("length", [1, 3])
def test_attention_reads_one_layer_of_a_cache(length, dtype, tolerance):
    shapes = (4, length, 6, 8), (2, 4, 300, 2, 8), (2, 4, 300, 2, 5)
    queries, keys, values = (jnp.asarray(normal(i, *x), dtype) for i, x in enumerate(shapes))
    # A whole row, a window in the overlap of the last two blocks, an idle row, and one key.
    first, stop = np.array([[0, 300], [170, 260], [9, 9], [128, 129]]).T[..., None]
    attend = partial(mj.dense_attention, queries, span=mj.Span(first, stop), sink=normal(3, 6))

    def in_place(*arrays):
        return attend(*(Slots(Slots.of(x).stored, x.dtype, jnp.int32(1)) for x in arrays))

    expected = attend(keys[1], values[1], implementation="reference")
    assert_close(jax.jit(in_place)(keys, values), expected, tolerance)
