import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.kernels.choice import find_kernel
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.sparse_attention import windowed_sparse_attention
from tests.helpers import assert_close, normal, value_and_grads
from tests.kernels.back_ends import PALLAS, assert_agrees, cast, dtype_for, rounded, running


def visible_entries(form, length, count):
    random = np.random.default_rng(0)
    if form == "span":
        first = np.sort(random.integers(0, count, (2, length)))
        return Span(first, np.minimum(first + random.integers(0, 300, (2, length)), count))
    indices = random.integers(0, count, (2, length, 3 if count < 100 else 70))  # With repeats.
    return np.where(random.random(indices.shape) < 0.3, -1, indices)


def run(implementation, length, window, history, visible, count, dtype=jnp.float32, shape=(3, 8)):
    lengths = np.random.default_rng(1).integers(0, window + 1, (2, length))
    lengths[:, -1] = window

    def attend(queries, window_kv, sink, entries):
        options = {"window": window, "scale": shape[1] ** -0.5, "implementation": implementation}
        entries = None if visible is None else entries
        output, log_mass = windowed_sparse_attention(
            queries.astype(dtype), window_kv, lengths, sink, entries, visible, **options
        )
        return jnp.concatenate([output, log_mass[..., None]], axis=-1)

    sizes = (length, *shape), (history + length, shape[1]), (count, shape[1])
    rows = (jnp.asarray(normal(i, 2, *size), jnp.bfloat16) for i, size in enumerate(sizes))
    queries, window_kv, entries = (x.astype(jnp.float32) for x in rows)
    with running(getattr(implementation, "name", implementation)):
        sink = normal(3, shape[0])
        return jax.block_until_ready(value_and_grads(attend, queries, window_kv, sink, entries))


@pytest.mark.parametrize(("length", "window", "history"), [(1, 4, 3), (9, 1, 0), (1031, 7, 2)])
@pytest.mark.parametrize(("form", "count"), [(None, 1), ("span", 601), ("few", 5), ("many", 40)])
def test_values_and_gradients(form, count, length, window, history):
    case = length, window, history, form and visible_entries(form, length, count), count
    assert_close(run("xla", *case), run("reference", *case))


def test_masked_blocks_equal_the_reference(monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.support.MASKED_BLOCK", 4)
    case = 35, 2, 0, visible_entries("few", 35, 13), 13
    assert_close(run("xla", *case), run("reference", *case))


def test_bfloat16():
    case = 70, 6, 0, visible_entries("many", 70, 40), 40
    assert_close(run("xla", *case, jnp.bfloat16), run("reference", *case), 3e-2)


@pytest.mark.parametrize(
    ("form", "count", "length", "window", "history", "shape"),
    [
        (None, 1, 9, 1, 0, (3, 8)),
        ("span", 301, 3, 70, 80, (3, 8)),
        ("few", 5, 1, 4, 3, (70, 8)),
        pytest.param("many", 150, 3, 128, 127, (64, 512), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("back_end", PALLAS)
def test_kernels(back_end, form, count, length, window, history, shape):
    case = length, window, history, form and visible_entries(form, length, count), count
    kernel = find_kernel("sparse_attention", back_end)
    if back_end == "tpu":  # Several blocks and segments.
        kernel = dataclasses.replace(kernel, block=32, segment_bytes=4 * max(shape[1], 128) * 96)
    actual = run(kernel, *case, dtype_for(back_end), shape)
    assert_agrees(actual, run("reference", *case, shape=shape), back_end)


@pytest.mark.slow
def test_the_tpu_kernel_across_bands():
    case = 133, 9, 4, None, 1
    assert_close(run("tpu", *case), run("reference", *case))


@pytest.mark.parametrize("back_end", ["xla", *PALLAS])
def test_nan_in_an_entry_that_nobody_chose_stays_there(back_end):
    queries, kv, entries = cast(
        (normal(0, 1, 2, 3, 8), normal(1, 1, 2, 8), normal(2, 1, 40, 8)), dtype_for(back_end)
    )

    def attend(entries):
        chosen, options = np.array([[[-1, 3], [-1, -1]]]), {"window": 2, "scale": 1.0}
        operands = queries, kv, np.array([[1, 2]]), np.zeros(3), entries, chosen
        return windowed_sparse_attention(*operands, implementation=back_end, **options)[0]

    with running(back_end):
        poisoned = jnp.full_like(entries, jnp.nan).at[0, 3].set(entries[0, 3])
        assert_close(value_and_grads(attend, poisoned), value_and_grads(attend, entries), 0)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_one_query_by_hand(implementation):
    query, window_kv, entries = np.ones((1, 1, 1, 1)), [[[9.0], [1.0], [2.0]]], [[[3.0], [9.0]]]
    output, log_mass = windowed_sparse_attention(
        *map(np.array, (query, window_kv, [[2]], [0.5], entries, [[[-1, 0, 0]]])),
        window=3,
        scale=1.0,
        implementation=implementation,
    )
    e = np.exp([1.0, 2.0, 3.0])
    assert output.item() == pytest.approx(e @ [1, 2, 3] / (e.sum() + np.exp(0.5)))
    assert log_mass.item() == pytest.approx(np.log(e[:2].sum() + np.exp(0.5)))


@pytest.mark.parametrize(
    ("back_end", "kv_heads", "per_head", "count"),
    [
        ("xla", 2, True, 40),
        ("xla", 2, False, 9),
        ("xla", 2, False, 150),
        ("reference", 1, False, 9),
        pytest.param("tpu", 1, False, 40, marks=pytest.mark.slow),
    ],
)
def test_top_k_attention_equals_jax_with_a_mask(back_end, kv_heads, per_head, count):
    indices = np.random.default_rng(0).integers(-3, count, (2, 7, kv_heads, 4))
    indices[..., 0] = np.arange(7)[:, None]
    indices = indices if per_head else indices[:, :, :1]
    mask = (indices[..., None] == np.arange(count)).any(3).swapaxes(1, 2)
    mask = mask.repeat(4 // mask.shape[1], axis=1)
    kernel = back_end
    if back_end == "tpu":  # The interpreter takes long over each row of a block.
        kernel = dataclasses.replace(find_kernel("sparse_attention", "tpu"), block=8)

    def ours(*qkv):
        own = indices if per_head else indices[:, :, 0]
        return mj.sparse_attention(*qkv, own, implementation=kernel)

    qkv = normal(0, 2, 7, 4, 8), normal(1, 2, count, kv_heads, 8), normal(2, 2, count, kv_heads, 8)
    with running(back_end):
        actual = jax.block_until_ready(value_and_grads(ours, *qkv))
    assert_close(actual, value_and_grads(partial(jax.nn.dot_product_attention, mask=mask), *qkv))


def test_a_query_without_keys_gives_zeros_and_bad_arguments_are_named():
    queries, keys, indices = normal(0, 1, 2, 3, 4), normal(1, 1, 5, 4), np.array([[[-1], [2]]])
    output = mj.sparse_attention(queries, keys, keys[..., :3], indices)
    assert_close(output[0], np.stack([np.zeros((3, 3)), np.tile(keys[0, 2, :3], (3, 1))]))
    for arguments, message in [
        ((queries[0], keys, None, indices), "queries must be"),
        ((queries, keys[..., :3], None, indices), "keys must have shape"),
        ((queries, keys, keys[:, :4], indices), "values must have shape"),
        ((queries, normal(1, 1, 5, 2, 4), None, indices), "2 heads must divide"),
        ((queries, keys, None, indices[0]), "indices must be integers of shape"),
        ((queries, keys, None, indices * 1.0), "indices must be integers of shape"),
    ]:
        with pytest.raises(mj.InputError, match=message):
            mj.sparse_attention(*arguments)


@pytest.mark.parametrize("back_end", PALLAS[:1])
def test_the_hopper_kernel_without_a_window(back_end):
    def attend(implementation, queries, keys):
        queries, indices = queries.astype(dtype_for(implementation)), np.array([[[5, 0], [-1, -1]]])
        return mj.sparse_attention(queries, keys, None, indices, implementation=implementation)

    operands = rounded(back_end, (normal(0, 1, 2, 3, 8), normal(1, 1, 9, 8)))
    with running(back_end):
        actual = jax.block_until_ready(value_and_grads(partial(attend, back_end), *operands))
    assert_agrees(actual, value_and_grads(partial(attend, "reference"), *operands), back_end)
