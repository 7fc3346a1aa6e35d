"""`materialized` changes no value, and is a limit to fusion only on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.fusion import materialized
from tests.helpers import assert_close, normal

X = normal(0, 8, 6)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="for a CPU's compiler")


def used_twice(x, mark=materialized):
    y = mark(x * x + 1)
    return y - 2, y + x


def test_a_value_with_two_consumers_is_computed_once():
    def products(mark):
        text = jax.jit(used_twice, static_argnums=1).lower(X, mark).compile().as_text()
        return text.count(" multiply("), text.count(" copy(")

    assert products(materialized) == (1, 0)
    assert products(lambda x: x) == (2, 0)


def test_every_transformation_sees_an_identity():
    def derivatives(mark):
        return jax.jit(jax.vmap(jax.hessian(lambda x: jnp.vdot(*used_twice(x, mark)))))(X)

    assert_close(derivatives(materialized), derivatives(lambda x: x))


def test_a_sharded_array_stays_where_it_is():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    x = jax.device_put(X, sharding := jax.NamedSharding(mesh, jax.P("data")))
    compiled = jax.jit(lambda x: materialized(x + 1) * 2).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled(x).sharding.is_equivalent_to(sharding, x.ndim)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_program_has_no_trace_of_it(platform):
    lowered = jax.jit(materialized).trace(X).lower(lowering_platforms=(platform,))
    assert "stablehlo." not in lowered.as_text()
    assert "call" not in lowered.as_text()
