"""Attention under context and tensor parallelism: its results, and what it sends."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import COMPRESSED, assert_close, normal, randomized
from tests.sharding.common import SEGMENTS, compiled_collectives, mesh_of, sharded

DENSE_TARGET = dataclasses.replace(COMPRESSED.indexer, target="dense")
CONFIGS = {
    "window": dataclasses.replace(COMPRESSED, kind="window", window=14),
    "sparse": COMPRESSED,
    "dense target": dataclasses.replace(COMPRESSED, indexer=DENSE_TARGET),
    "heavy": dataclasses.replace(COMPRESSED, kind="heavy"),
    "grouped": mj.AttentionConfig(
        num_heads=12, num_kv_heads=3, head_dim=4, window=20, bias=True, output_bias=True, sink=True
    ),
    "normed": mj.AttentionConfig(num_heads=4, num_kv_heads=2, head_dim=4, qk_norm="all_heads"),
    "latent": mj.LatentAttentionConfig(
        num_heads=4, kv_rank=6, query_rank=8, head_dim=4, rope_dim=2, value_dim=3, bias=True
    ),
}


def layer(config, axes=None):
    kinds = {"grouped": mj.Attention, "latent": mj.LatentAttention}
    kind = kinds.get(config.kind, mj.CompressedSparseAttention)
    return randomized(lambda rngs: kind(16, config, axes=axes, rngs=rngs))


@jax.jit
def measure(attention, x, segment_ids):
    def loss(attention, x):
        y, stats = attention(x, segment_ids)
        return (y * normal(1, *y.shape)).mean() + (stats.aux_loss if stats else 0), (y, stats)

    return jax.tree.leaves(jax.value_and_grad(loss, (0, 1), has_aux=True)(attention, x))


@pytest.mark.parametrize(
    ("name", "mesh", "length"),
    [
        ("window", "context=8 zigzag", None),  # A halo spans five pieces.
        ("sparse", "context=8", None),
        ("sparse", "context=4 zigzag", 64),  # Unpacked, and each piece is whole groups.
        ("sparse", "context=8", 3),
        ("dense target", "context=4 tensor=2 zigzag", None),
        ("heavy", "context=2 tensor=2", 64),
        ("heavy", "context=8 zigzag", 45),
        ("grouped", "context=4 tensor=2 zigzag", None),
        ("grouped", "context=2 tensor=4", 40),
        ("normed", "tensor=4", None),
        ("latent", "fsdp=2 context=2 tensor=2 zigzag", None),
    ],
)
def test_equals_one_device(name, mesh, length):
    inputs = (normal(0, 2, length, 16), None) if length else (normal(0, 3, 37, 16), SEGMENTS)
    expected = measure(layer(CONFIGS[name]), *inputs)
    context, axes = mesh_of(mesh)
    with context:
        assert_close(measure(layer(CONFIGS[name], axes), *inputs), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("kind", "per_token"), [("sparse", 160), ("heavy", 4), ("window", 0)])
def test_a_flash_layer_gathers_only_its_entries(kind, per_token, packed):
    length, config = 4096, mj.CompressedAttentionConfig(kind=kind)
    with mesh_of("context=8")[0]:
        attention = jax.eval_shape(
            lambda: mj.CompressedSparseAttention(4096, config, rngs=nnx.Rngs(0))
        )
        x = jax.ShapeDtypeStruct((1, length, 4096), np.float32, sharding=jax.P(None, "context"))
        segment_ids = np.ones((1, length), np.int32) if packed else None
        sent = compiled_collectives(lambda layer, *a: layer(*a), attention, x, segment_ids)

    def values(collective):
        return sum(one.size for one in sent if one.kind == collective)

    # Values and gates: of both compressors, 2 x 2 x (512 + 128) per token, or else 2 x 512.
    pooled = {"sparse": (7 if packed else 4) * 2560, "heavy": 127 * packed * 1024, "window": 0}
    assert values("all-gather") == per_token * length
    assert values("collective-permute") == 127 * 512 + pooled[kind]
    assert values("all-reduce") <= 4
    assert values("all-to-all") == values("reduce-scatter") == 0


def test_decoding_equals_the_full_pass():
    x, attention = normal(0, 3, 12, 16), layer(COMPRESSED)
    expected, _ = attention(x)
    with mesh_of("fsdp=2 context=2 tensor=2")[0]:
        attention = sharded(attention)
        first, cache = attention.decode(x[:, :6], attention.init_cache(3, 12, np.float32))
        second, _ = attention.decode(x[:, 6:], cache)
    assert_close(np.concatenate([first, second], axis=1), expected)
