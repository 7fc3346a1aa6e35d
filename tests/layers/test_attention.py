"""Packing, padding and decoding, for every kind of attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import (
    COMPRESSED,
    GROUPED,
    assert_close,
    normal,
    randomized,
    temporaries,
    value_and_grads,
)

CONFIGS = {
    "grouped": GROUPED.attention,
    "sliding": dataclasses.replace(GROUPED.attention, window=5),
    **{kind: dataclasses.replace(COMPRESSED, kind=kind) for kind in ("window", "sparse", "heavy")},
}
X = normal(0, 1, 90, 16)


@functools.cache
def layer(config, **options):
    grouped = isinstance(config, mj.AttentionConfig)
    kind = mj.Attention if grouped else mj.CompressedSparseAttention
    return randomized(lambda rngs: kind(16, config, **options, rngs=rngs))


forward = jax.jit(lambda attention, *args: attention(*args))
decode = jax.jit(lambda attention, *args: attention.decode(*args))


@pytest.mark.parametrize("kind", CONFIGS)
def test_packed_equals_alone_at_every_offset(kind):
    """Row r holds r pad tokens, a document of r + 1, one of 70, and padding."""
    attention = layer(CONFIGS[kind])
    alone = forward(attention, X)[0][0]
    rows, ids = np.full((9, 90, 16), np.nan, np.float32), np.zeros((9, 90), int)
    for r in range(9):
        ids[r, r : 2 * r + 71] = [1] * (r + 1) + [2] * 70
        rows[r, ids[r] != 0] = np.concatenate([X[0, : r + 1], X[0, :70]])
    packed = forward(attention, rows, ids)[0]
    for r in range(9):
        assert_close(packed[r, ids[r] != 0], np.concatenate([alone[: r + 1], alone[:70]]))
    assert not packed[ids == 0].any()


@pytest.mark.parametrize("kind", ["grouped", "sparse", "heavy"])
def test_packed_gradients_and_indexer_loss_equal_those_alone(kind):
    def loss(attention, x, ids, cotangent):
        y, stats = attention(x, ids)
        return (y * cotangent).sum() + (0 if stats is None else stats.kl_sum)

    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    attention, cotangent = layer(CONFIGS[kind]), normal(2, 1, 90, 16)
    ids = np.repeat([0, 1, 2, 0], [3, 37, 43, 7])[None]
    value, (grads, dx) = run(attention, X, ids, cotangent)
    first, second = (
        run(attention, X[:, s], None, cotangent[:, s]) for s in (np.s_[3:40], np.s_[40:83])
    )
    assert_close(
        (value, grads), jax.tree.map(jnp.add, (first[0], first[1][0]), (second[0], second[1][0]))
    )
    assert_close(
        dx, np.pad(np.concatenate([first[1][1], second[1][1]], 1), ((0, 0), (3, 7), (0, 0)))
    )


@pytest.mark.parametrize("chunk", [1, 11])
@pytest.mark.parametrize("kind", CONFIGS)
def test_decoding_equals_the_full_pass_at_every_offset(kind, chunk):
    """Row r has a prompt of r tokens, padded on both sides, and then continues in chunks."""
    attention = layer(CONFIGS[kind])
    full = np.asarray(forward(attention, X)[0][0])
    offsets = np.arange(10)[:, None]
    position = np.arange(12) - offsets % 3
    real = (position >= 0) & (position < offsets)
    cache = attention.init_cache(10, 90, jnp.float32)
    y, cache = decode(attention, X[0, position], cache, real)
    assert_close(y[real], full[position[real]])
    for start in range(0, 77, chunk):
        position = offsets + start + np.arange(chunk)
        y, cache = decode(attention, X[0, position], cache)
        assert_close(y, full[position])


@pytest.mark.parametrize("kind", ["grouped", "sparse"])
def test_overrunning_the_cache_is_visible(kind):
    attention = layer(CONFIGS[kind])
    y, _ = decode(attention, X[:, :9], attention.init_cache(1, 8, jnp.float32))
    assert np.isnan(y).all()


@pytest.mark.parametrize("kind", ["sparse", "heavy"])
@pytest.mark.parametrize("length", [3, 90])
def test_xla_equals_the_reference(kind, length):
    def run(implementation):
        attention = layer(CONFIGS[kind], implementation=implementation)
        return jax.tree.leaves(value_and_grads(lambda a, x: a(x)[0], attention, X[:, :length]))

    assert_close(run("xla"), run("reference"))


@pytest.mark.parametrize("target", ["selected", "joint", "dense"])
def test_the_indexer_learns_from_its_loss_alone(target):
    indexer = dataclasses.replace(COMPRESSED.indexer, target=target)
    attention = layer(dataclasses.replace(COMPRESSED, indexer=indexer))

    def reached(objective):
        grads, dx = jax.jit(jax.grad(objective, (0, 1)))(attention, X)
        flat = nnx.to_flat_state(nnx.state(grads))
        return {path: bool(grad[...].any()) for path, grad in flat}, dx.any()

    by_loss, input_reached = reached(lambda a, x: a(x)[1].aux_loss)
    assert by_loss == {path: path[0] == "indexer" for path in by_loss}
    assert not input_reached
    by_output, _ = reached(lambda a, x: a(x)[0].sum())
    assert by_output == {path: path[0] != "indexer" for path in by_output}


@pytest.mark.parametrize(
    ("kind", "target"), [("sparse", "joint"), ("sparse", "dense"), ("heavy", "joint")]
)
def test_memory_is_linear_in_the_length(kind, target):
    indexer = dataclasses.replace(COMPRESSED.indexer, target=target)
    attention = layer(dataclasses.replace(COMPRESSED, kind=kind, indexer=indexer))

    def loss(attention, x):
        y, stats = attention(x)
        return y.sum() + stats.aux_loss

    def measure(length):
        return temporaries(jax.grad(loss), attention, jax.ShapeDtypeStruct((1, length, 16), "f4"))

    assert measure(65536) <= 4.2 * measure(16384)


def test_biases_and_the_norm_switch_of_compressed_attention():
    """A bias is the weight of a constant input, and a norm of huge `eps` only scales."""
    x, eps = normal(0, 1, 13, 16), 1e12
    config = dataclasses.replace(COMPRESSED, kind="window", qk_norm=False)
    biased = dataclasses.replace(config, bias=True, output_bias=True)
    layer = randomized(lambda rngs: mj.CompressedSparseAttention(16, biased, rngs=rngs))
    normed = dataclasses.replace(config, qk_norm=True, query_rank=config.query_rank + 1)
    plain = mj.CompressedSparseAttention(17, normed, rngs=nnx.Rngs(0))

    def joined(linear):
        return jnp.concatenate([linear.kernel[...], linear.bias[...][None]])

    for norm in (plain.query_norm, plain.kv_norm):
        norm.eps, norm.gain[...] = eps, norm.gain[...] * eps**0.5
    plain.query_down.kernel[...] = jnp.concatenate(
        [joined(layer.query_down), jnp.eye(17)[:, 16:]], 1
    )
    plain.query_up.kernel[...], plain.kv.kernel[...] = joined(layer.query_up), joined(layer.kv)
    plain.sink[...], plain.output_down[...] = layer.sink[...], layer.output_down[...]
    plain.output_up.kernel[...] = jnp.pad(layer.output_up.kernel[...], ((0, 0), (0, 1)))
    expected = plain(np.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1))[0][..., :16]
    assert_close(layer(x)[0], expected + layer.output_up.bias[...])
