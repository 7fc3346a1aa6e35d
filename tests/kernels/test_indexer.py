from pathlib import Path

import jax
import numpy as np
import pytest

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.indexer import (
    IndexInputs,
    Teacher,
    captured_mass,
    indexer_loss,
    select_entries,
)
from moe_jax.kernels.sparse_attention import windowed_sparse_attention
from tests.helpers import assert_close, normal
from tests.kernels.back_ends import PALLAS, cast, dtype_for, running

TARGETS = ["selected", "joint", "dense"]


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("name", ["basic", "short", "ragged"])
def test_vectors(name, implementation):
    case = dict(np.load(Path(__file__).parents[1] / "data" / "indexer" / f"{name}.npz"))
    shape, scale = case["q"].shape[:2], float(case["softmax_scale"])
    seen = np.broadcast_to(np.arange(1, shape[1] + 1), shape)
    visible = Span(0 * seen, seen // case["ratio"])
    index = IndexInputs(case["index_q"], case["index_weights"], case["index_k"])
    selected = select_entries(
        index, visible, top_k=int(case["top_k"]), implementation=implementation
    )
    np.testing.assert_array_equal(selected, case["indices"])

    _, local_log_mass = windowed_sparse_attention(
        case["q"], case["window_kv"], seen, case["sink"], window=int(case["window"]), scale=scale
    )
    teacher = Teacher(case["q"], local_log_mass, case["compressed_kv"])

    def loss(index, teacher, target):
        options = {"target": target, "scale": scale, "implementation": implementation}
        return (
            indexer_loss(index, teacher, selected, visible, **options) * case["coeff"] / seen.size
        )

    for target in TARGETS:
        value, (dindex, dteacher) = jax.value_and_grad(loss, (0, 1))(index, teacher, target)
        expected = IndexInputs(*(case[f"{target}_grad_index_{x}"] for x in ("q", "weights", "k")))
        assert_close((value, dindex), (case[f"{target}_loss"], expected), 1e-5)
        assert not any(gradient.any() for gradient in dteacher)


def long_problem(length=1100, count=777):
    """Several chunks of queries and blocks of entries, in two documents."""
    stop = np.broadcast_to(np.arange(length) * count // length, (2, length))
    visible = Span(np.where(stop > 300, 300, 0), stop)
    index = IndexInputs(normal(0, 2, length, 2, 4), normal(1, 2, length, 2), normal(2, 2, count, 4))
    teacher = Teacher(normal(3, 2, length, 3, 4), normal(4, 2, length, 3), normal(5, 2, count, 4))
    return index, teacher, visible


def test_ties_go_to_the_lower_index_in_any_block():
    index, _, visible = long_problem()
    index = jax.tree.map(np.round, index)  # Exact sums, with many ties and signed zeros.
    expected = select_entries(index, visible, top_k=5, implementation="reference")
    np.testing.assert_array_equal(select_entries(index, visible, top_k=5), expected)

    level = select_entries(index._replace(queries=0 * index.queries), visible, top_k=5)
    np.testing.assert_array_equal(level[0, -1], 300 + np.arange(5))


@pytest.mark.parametrize("target", TARGETS)
def test_loss_over_chunks_and_blocks(target):
    index, teacher, visible = long_problem()
    selected = select_entries(index, visible, top_k=5)
    actual, expected = (
        jax.value_and_grad(indexer_loss)(
            index, teacher, selected, visible, target=target, scale=0.5, implementation=name
        )
        for name in ("xla", "reference")
    )
    assert_close(actual, expected)


def test_captured_mass_by_hand():
    index, teacher, visible = long_problem(40, 30)
    selected = np.asarray(select_entries(index, visible, top_k=4))
    mass = np.exp(teacher.queries[1, 39] @ teacher.entries[1, :29].T * 0.5)
    target = (mass / (mass.sum(1) + np.exp(teacher.local_log_mass[1, 39]))[:, None]).sum(0)
    captured = captured_mass(teacher, selected, visible, scale=0.5)
    assert captured[1, 39] == pytest.approx(target[selected[1, 39]].sum() / target.sum(), 1e-5)


@pytest.mark.parametrize(("length", "count", "top_k"), [(1, 5, 9), (270, 600, 7), (70, 600, 90)])
@pytest.mark.parametrize("back_end", PALLAS)
def test_kernels_select_what_the_reference_does(back_end, length, count, top_k):
    # Whole numbers make every score exact, with many ties.
    shapes = (2, length, 3, 20), (2, length, 3), (2, count, 20)
    index = IndexInputs(*(normal(i, *shape).round() for i, shape in enumerate(shapes)))
    stop = np.arange(1, length + 1) * np.array([[count], [count // 3]]) // length
    visible = Span(np.where(stop > 300, 300, 0), stop)
    expected = select_entries(index, visible, top_k=top_k, implementation="reference")
    with running(back_end, blocks=3):
        index = cast(index, dtype_for(back_end))
        actual = select_entries(index, visible, top_k=top_k, implementation=back_end)
        np.testing.assert_array_equal(actual, expected)
