"""The layouts in which checkpoints fuse arrays."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.hf.sources import Part, Source
from tests.helpers import normal


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 3), st.booleans())
def test_each_part_of_a_fused_tensor_is_read_and_written_in_its_place(sizes, heads, is_convolution):
    blocks = [normal(seed, heads, size, 5) for seed, size in enumerate(sizes)]
    stored = np.concatenate(blocks, axis=1).reshape(-1, *[1] * is_convolution, 5)
    written = np.zeros_like(stored)
    for position, block in enumerate(blocks):
        array, part = block.reshape(-1, 5).T, Part(position, tuple(sizes), heads)
        source = Source("w", part=part, unit_axes=(1,) * is_convolution)
        assert source.tensors(array.shape) == {"w": stored.shape}
        np.testing.assert_array_equal(source.view(stored, array.shape).reshape(array.shape), array)
        place = source.view(written, array.shape)
        place[...] = array.reshape(place.shape)
    np.testing.assert_array_equal(written, stored)
