import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.kernels import products
from moe_jax.kernels.common import pick
from tests.helpers import assert_close, normal, value_and_grads


def test_an_exact_product_of_bfloat16_tokens_keeps_float32s_precision(monkeypatch):
    monkeypatch.setattr(products, "device_class", lambda: "gpu")
    monkeypatch.setattr(products, "product", _in_float32)  # A CPU lacks some bfloat16 products.
    x, matrix = jnp.asarray(normal(0, 2, 9, 64), jnp.bfloat16), normal(1, 64, 5)
    y, (dx, dmatrix) = value_and_grads(products.exact_project, x, matrix)
    wide, dy = np.asarray(x, np.float64), normal(99, 2, 9, 5).astype(np.float64)
    assert_close((y, dmatrix), (wide @ matrix, np.einsum("bsa,bsc->ac", wide, dy)), 1e-6)
    assert_close(dx, dy @ matrix.T, 1e-2)


def _in_float32(spec, a, b):
    assert a.dtype == b.dtype == jnp.bfloat16
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32))


def test_picking_columns_is_a_gather_in_both_directions():
    x, columns = normal(0, 3, 6), np.array([[0, 5], [2, 2], [-1, 6]])
    one_hot = jax.nn.one_hot(columns, 6)
    expected = value_and_grads(lambda x: jnp.einsum("rn,rkn->rk", x, one_hot), x)
    assert_close(value_and_grads(lambda x: pick(x, columns), x), expected)
    assert "scatter" not in str(jax.make_jaxpr(jax.grad(lambda x: pick(x, columns).sum()))(x))
