import ml_dtypes
import numpy as np
import pytest

from moe_jax.hf.transposing import copy_into


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_is_copied_as_numpy_copies_it(seed):
    random = np.random.default_rng(seed)
    shape = [*random.integers(1, 4, random.integers(3)), *random.choice([1, 5, 128, 300], 2)]
    shape = shape[random.choice([0, 0, 0, len(shape) - 1, len(shape)]) :]

    def laid_out():
        """A part of a larger array, with its axes in any order."""
        order = random.permutation(len(shape))
        dtype = [np.float32, ml_dtypes.bfloat16][random.integers(2)]
        whole = random.normal(size=[shape[axis] + 1 for axis in order]).astype(dtype)
        return whole, whole.transpose(np.argsort(order))[(*map(slice, shape), ...)]

    (_, values), (whole, place) = laid_out(), laid_out()
    before = whole.copy()
    place[...] = values
    expected, whole[...] = whole.copy(), before
    copy_into(place, values)
    assert whole.tobytes() == expected.tobytes()
