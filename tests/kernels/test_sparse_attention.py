import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.sparse_attention import sparse_attention
from tests.helpers import assert_close, normal, value_and_grads


def visible_entries(form, length, count):
    random = np.random.default_rng(0)
    if form == "span":
        first = np.sort(random.integers(0, count, (2, length)))
        return Span(first, np.minimum(first + random.integers(0, 300, (2, length)), count))
    indices = np.argsort(random.random((2, length, count)))[..., :3]
    return np.where(random.random(indices.shape) < 0.3, -1, indices)


def run(implementation, length, window, history, visible, count, dtype=jnp.float32):
    lengths = np.random.default_rng(1).integers(0, window + 1, (2, length))

    def attend(queries, window_kv, sink, entries):
        options = {"window": window, "scale": 0.4, "implementation": implementation}
        entries = None if visible is None else entries
        output, log_mass = sparse_attention(
            queries, window_kv, lengths, sink, entries, visible, **options
        )
        return jnp.concatenate([output, log_mass[..., None]], axis=-1)

    rows = normal(0, 2, length, 3, 8), normal(1, 2, history + length, 8), normal(3, 2, count, 8)
    queries, window_kv, entries = (jnp.asarray(x, dtype) for x in rows)
    return value_and_grads(attend, queries, window_kv, normal(2, 3), entries)


@pytest.mark.parametrize(("length", "window", "history"), [(1, 4, 3), (9, 1, 0), (1031, 7, 2)])
@pytest.mark.parametrize(("form", "count"), [(None, 1), ("span", 601), ("few", 5), ("many", 40)])
def test_values_and_gradients(form, count, length, window, history):
    case = length, window, history, form and visible_entries(form, length, count), count
    assert_close(run("xla", *case), run("reference", *case))


def test_bfloat16():
    case = 70, 6, 0, visible_entries("many", 70, 40), 40
    assert_close(run("xla", *case, jnp.bfloat16), run("reference", *case), 3e-2)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_one_query_by_hand(implementation):
    query, window_kv, entries = np.ones((1, 1, 1, 1)), [[[9.0], [1.0], [2.0]]], [[[3.0], [9.0]]]
    output, log_mass = sparse_attention(
        *map(np.array, (query, window_kv, [[2]], [0.5], entries, [[[-1, 0]]])),
        window=3,
        scale=1.0,
        implementation=implementation,
    )
    e = np.exp([1.0, 2.0, 3.0])
    assert output.item() == pytest.approx(e @ [1, 2, 3] / (e.sum() + np.exp(0.5)))
    assert log_mass.item() == pytest.approx(np.log(e[:2].sum() + np.exp(0.5)))
