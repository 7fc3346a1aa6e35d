import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels import chunks, matmuls
from moe_jax.kernels.chunked_sum import sum_over_chunks
from moe_jax.kernels.common import pick
from moe_jax.kernels.indexer import inputs
from tests.helpers import assert_close, normal, value_and_grads


def test_an_exact_product_of_bfloat16_tokens_keeps_float32s_precision(monkeypatch):
    monkeypatch.setattr(matmuls, "device_class", lambda: "gpu")
    monkeypatch.setattr(matmuls, "einsum", _in_float32)  # A CPU lacks some bfloat16 products.
    x, matrix = jnp.asarray(normal(0, 2, 9, 64), jnp.bfloat16), normal(1, 64, 5)
    y, (dx, dmatrix) = value_and_grads(matmuls.exact_project, x, matrix)
    wide, dy = np.asarray(x, np.float64), normal(99, 2, 9, 5).astype(np.float64)
    assert_close((y, dmatrix), (wide @ matrix, np.einsum("bsa,bsc->ac", wide, dy)), 1e-6)
    assert_close(dx, dy @ matrix.T, 1e-2)


def _in_float32(spec, a, b):
    chex.assert_type([a, b], jnp.bfloat16)
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32))


def test_an_accelerators_projection_by_groups(monkeypatch):
    monkeypatch.setattr(matmuls, "device_class", lambda: "gpu")
    monkeypatch.setattr(matmuls, "einsum", _in_float32)
    x, matrices = normal(0, 2, 5, 3, 8), normal(1, 3, 8, 4)
    assert_close(
        value_and_grads(matmuls.project_groups, jnp.asarray(x, jnp.bfloat16), matrices),
        value_and_grads(partial(jnp.einsum, "bsga,gac->bsgc"), x, matrices),
        2e-2,
    )


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_indexers_sum_over_heads(device, monkeypatch):
    monkeypatch.setattr(inputs, "device_class", lambda: device)
    operands = normal(0, 2, 5, 3, 7), normal(1, 2, 5, 3)
    expected = value_and_grads(lambda x, w: jnp.einsum("bqhk,bqh->bqk", x * (x > 0), w), *operands)
    assert_close(value_and_grads(inputs.sum_heads, *operands), expected)


def test_an_accelerators_recomputed_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "device_class", lambda: "gpu")

    def running_sum(x):
        def add_chunk(total, _, chunk):
            sums = total + jnp.cumsum(jnp.sin(chunk), axis=1)
            return sums[:, -1:], sums

        return chunks.over_chunks(add_chunk, jnp.zeros((2, 1)), x, 3)[1]

    x = normal(0, 2, 8)
    assert_close(
        value_and_grads(running_sum, x), value_and_grads(lambda x: jnp.sin(x).cumsum(1), x)
    )


def test_a_loop_over_chunks_casts_its_matrix_once():
    def term(matrix, chunk, _):
        return jnp.sin(matmuls.project(chunk, matrix)).sum()

    gradient = jax.grad(lambda *operands: sum_over_chunks(term, *operands, None), (0, 1))
    traced = jax.make_jaxpr(gradient)(normal(0, 5, 7), jnp.ones((2, 3, 5), jnp.bfloat16))
    (scan,) = (eqn for eqn in traced.eqns if eqn.primitive.name == "scan")
    cast = re.compile(r"bf16\[5,7\] = convert_element_type")
    assert cast.search(str(traced))
    assert not cast.search(str(scan.params["jaxpr"]))


def test_picking_columns_is_a_gather_in_both_directions():
    x, columns = normal(0, 3, 6), np.array([[0, 5], [2, 2], [-1, 6]])
    one_hot = jax.nn.one_hot(columns, 6)
    expected = value_and_grads(lambda x: jnp.einsum("rn,rkn->rk", x, one_hot), x)
    assert_close(value_and_grads(lambda x: pick(x, columns), x), expected)
    assert "scatter" not in str(jax.make_jaxpr(jax.grad(lambda x: pick(x, columns).sum()))(x))
