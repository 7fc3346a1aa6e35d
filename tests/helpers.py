"""Comparisons, random inputs and tiny models."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moe_jax as mj


def assert_close(actual, expected, tolerance=2e-5):
    """Each array agrees to `tolerance` of its largest value."""
    actual, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (actual, expected))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_equal_comparator(
        lambda a, b: np.isfinite(a).all() and _largest(a - b) <= tolerance * _largest(b) + 1e-9,
        lambda a, b: f"off by {_largest(a - b)} in {_largest(b)}",
        actual,
        expected,
    )


def _largest(values):
    return np.abs(values).max(initial=0)


def with_gate_scales_joined(grads):
    """Gradients in which each hyper-connection's `scale` is one array with its `base`.

    A scale's gradient is a sum that nearly cancels: on its own, transformers' float32 value
    is 2e-5 from its float64 one.
    """
    flat = {path: leaf[...] for path, leaf in nnx.to_flat_state(grads)}
    for path in [path for path in flat if path[-1] == "scale"]:
        base = (*path[:-1], "base")
        flat[base] = jnp.concatenate([flat[base], flat.pop(path)], axis=-1)
    return {".".join(map(str, path)): leaf for path, leaf in flat.items()}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_tokens(seed, *shape):
    return np.random.default_rng(seed).integers(0, 61, shape, np.int32)


def value_and_grads(function, *args):
    """The output, and every argument's gradient under a fixed random cotangent."""

    def run(*args):
        output, pull_back = jax.vjp(function, *args)
        return output, pull_back(jnp.asarray(normal(99, *output.shape), output.dtype))

    return jax.jit(run)(*args)


def temporaries(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def randomized(build, seed=0):
    """The module that `build(rngs)` makes, with every float random: no gain is 1, no bias 0."""
    random = np.random.default_rng(seed)
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))

    def fill(path, leaf):
        name = jax.tree_util.keystr(path)
        if "hash_table" in name:
            return jnp.asarray(
                np.argsort(random.random((*leaf.shape[:-1], 4)))[..., : leaf.shape[-1]]
            )
        values = random.standard_normal(leaf.shape, np.float32)
        if "gain" in name:
            values = 1 + 0.2 * values
        elif any(part in name for part in ("kernel", "experts", "output_down")):
            values /= leaf.shape[-2] ** 0.5
        else:
            values *= 0.3
        return jnp.asarray(values, leaf.dtype)

    return nnx.merge(graph, jax.tree.map_with_path(fill, state))


COMPRESSED = mj.CompressedAttentionConfig(
    num_heads=4,
    head_dim=8,
    rope_dim=4,
    query_rank=12,
    output_groups=2,
    output_rank=6,
    window=5,
    heavy_ratio=8,
    indexer=mj.IndexerConfig(num_heads=3, head_dim=8, top_k=3),
    compressed_rope=mj.Rope(1000.0, mj.Yarn(4.0, 32)),
)
GROUPED = mj.ModelConfig(
    vocab_size=61,
    d_model=16,
    num_layers=3,
    attention=mj.AttentionConfig(num_heads=4, num_kv_heads=2, head_dim=8, qk_norm=True),
    router=mj.RouterConfig(4, 2, expert_loss=0.1, z_loss=0.01, bias_update="sign"),
    d_expert=12,
)
V4 = dataclasses.replace(
    GROUPED,
    attention=COMPRESSED,
    attention_cycle=("window", "sparse", "heavy"),
    router=mj.RouterConfig.preset("deepseek_v4", num_experts=4, top_k=2, expert_loss=0.1),
    shared_experts=1,
    hash_layers=1,
    swiglu_limit=1.5,
    hyper_connections=mj.HyperConfig(streams=2),
    mtp=True,
)


@functools.cache
def tiny_model(config=GROUPED, **options):
    return randomized(lambda rngs: mj.Decoder(config, **options, rngs=rngs))


def loss_and_grads(model, *args, **options):
    """((loss, stats), gradients)."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        return mj.lm_loss(nnx.merge(graph, params, rest), *args, **options)

    return jax.value_and_grad(loss, has_aux=True)(params)
