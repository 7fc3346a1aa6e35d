"""The grouped matmul on its own, against a loop over the groups."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.invariance import batch_invariantly
from moe_jax.kernels.grouped_matmul import sorted_rows
from moe_jax.kernels.grouped_matmul.megablox import Kernels as Megablox
from tests.helpers import assert_close, normal, value_and_grads
from tests.kernels.back_ends import PALLAS, TOKAMAX, assert_agrees, dtype_for, rounded, running
from tests.kernels.test_experts import Poisoned

SIZES = np.array([0, 21, 0, 3, 40, 0])
BACK_ENDS = {
    "poisoned": partial(sorted_rows.matmul, Poisoned(row_multiple=16)),
    "megablox": partial(mj.grouped_matmul, implementation=Megablox(row_multiple=32)),
}


def group_by_group(rows, matrices, sizes=SIZES):
    *groups, rest = jnp.split(rows, np.cumsum(sizes))
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return jnp.concatenate([*products, jnp.zeros((len(rest), matrices.shape[2]))])


@pytest.mark.parametrize("back_end", ["reference", "xla", *BACK_ENDS, TOKAMAX, *PALLAS])
def test_values_and_gradients_with_nan_where_nothing_is_read(back_end):
    rows, matrices = rounded(back_end, (normal(0, 70, 19), normal(1, 6, 19, 13)))
    expected = value_and_grads(group_by_group, rows, matrices)
    if back_end not in ("reference", "tokamax"):  # These multiply every row by every matrix.
        matrices = matrices.at[SIZES == 0].set(jnp.nan)
    if back_end != "tokamax":
        rows = rows.at[SIZES.sum() :].set(jnp.nan)
    matmul = BACK_ENDS.get(back_end) or partial(mj.grouped_matmul, implementation=back_end)

    def function(rows, matrices):
        return matmul(rows.astype(dtype_for(back_end)), matrices, jnp.asarray(SIZES))

    with running(back_end):
        actual = jax.block_until_ready(value_and_grads(function, rows, matrices))
    assert_agrees(actual, expected, back_end)
    y, (drows, dmatrices) = actual
    assert not (y[64:].any() or drows[64:].any() or dmatrices[SIZES == 0].any())


@settings(max_examples=4)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=9), st.integers(0, 9))
def test_random_groups(sizes, spare):
    operands = normal(0, sum(sizes) + spare, 5), normal(1, len(sizes), 5, 3)
    assert_close(
        value_and_grads(partial(mj.grouped_matmul, group_sizes=sizes), *operands),
        value_and_grads(partial(group_by_group, sizes=sizes), *operands),
    )


def test_bfloat16_rows_keep_their_dtype_and_float32_matrices_theirs():
    rows, matrices = normal(0, 70, 64), normal(1, 6, 64, 8)
    matmul = partial(mj.grouped_matmul, group_sizes=SIZES)
    y, grads = value_and_grads(matmul, jnp.asarray(rows, jnp.bfloat16), matrices)
    chex.assert_type([y, *grads], [jnp.bfloat16, jnp.bfloat16, jnp.float32])
    assert_close((y, grads), value_and_grads(group_by_group, rows, matrices), 2e-2)


def test_a_rows_bits_do_not_depend_on_the_batch_under_invariance():
    rows, matrices = normal(0, 70, 19), normal(1, 6, 19, 13)

    @jax.jit
    def invariant(*operands):
        return batch_invariantly(partial(mj.grouped_matmul, *operands))

    together = invariant(rows, matrices, SIZES)
    assert_close(together, group_by_group(rows, matrices))
    alone = invariant(rows[30:31], matrices, np.array([0, 0, 0, 0, 1, 0]))
    chex.assert_trees_all_equal(alone, together[30:31])


@pytest.mark.parametrize(
    ("shapes", "sizes", "message"),
    [
        (((2, 4, 3), (2, 3, 5)), [1, 1], r"rows must be \[rows, a\]"),
        (((4, 3), (2, 5, 3)), [1, 1], "matrices must have shape"),
        (((4, 3), (2, 3, 5)), [1, 1, 1], "group_sizes must have shape"),
        (((4, 3), (2, 3, 5)), [1.0, 1.0], "group_sizes must be integers"),
        (((4, 3), (2, 3, 5)), [-1, 1], "group_sizes must lie in"),
        (((4, 3), (2, 3, 5)), [3, 2], "add up to 5, but rows has 4"),
    ],
)
def test_bad_arguments_are_named(shapes, sizes, message):
    with pytest.raises(mj.InputError, match=message):
        mj.grouped_matmul(*map(np.ones, shapes), sizes)
