"""On a CPU, a loop that stacks bfloat16 rewrites the whole stack at each step."""

import jax
import jax.numpy as jnp
import pytest

import moe_jax as mj
from moe_jax.kernels.chunked_sum import sum_over_chunks
from moe_jax.kernels.recurrence import linear_recurrence

HEADS = jax.ShapeDtypeStruct((1, 4096, 4, 64), jnp.bfloat16)
FUNCTIONS = {
    "dense": lambda x: mj.dense_attention(x, x, x, mj.Span(0, jnp.arange(4096) + 1)),
    "sparse": lambda x: mj.sparse_attention(x, x[:, :, 0], None, jnp.zeros((1, 4096, 64), int)),
    "recurrence": lambda x: linear_recurrence(x, x, x, -x[..., 0])[0],
    "loss": lambda x: sum_over_chunks(
        lambda a, b, _: (a * b).sum(dtype=float), x[0, 0], x[0], None
    ),
}


def stacked_dtypes(program):
    for equation in program.eqns:
        if equation.primitive.name == "scan":
            steps = (equation.params["length"],)
            yield from (x.aval.dtype.name for x in equation.outvars if x.aval.shape[:1] == steps)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from stacked_dtypes(inner)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_loop_stacks_bfloat16(name):
    program = jax.make_jaxpr(jax.grad(lambda x: FUNCTIONS[name](x).sum().astype(float)))(HEADS)
    dtypes = set(stacked_dtypes(program.jaxpr))
    assert "float32" in dtypes
    assert "bfloat16" not in dtypes
