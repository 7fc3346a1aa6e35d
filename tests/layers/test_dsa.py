"""Sparse latent attention, against its formula and against itself in other settings."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax as mj
from tests.helpers import assert_close, normal, random_tokens, randomized, temporaries

INDEXER = mj.TokenIndexerConfig(num_heads=12, head_dim=6, top_k=4)
SIZES = {"num_heads": 4, "query_rank": 6, "kv_rank": 5, "head_dim": 4, "value_dim": 3}
PLAIN = mj.SparseLatentAttentionConfig(**SIZES, rope=None, rope_dim=0, indexer=INDEXER)
POOLED = dataclasses.replace(PLAIN, indexer=dataclasses.replace(INDEXER, pool=2))
EVERYTHING = dataclasses.replace(POOLED, rope=mj.Rope(), rope_dim=2, sink=True, output_gate=True)


def layer_of(config, **options):
    return randomized(lambda rngs: mj.SparseLatentAttention(8, config, **options, rngs=rngs))


def by_formula(layer, x):
    """One document, with every score in memory. The output, and KL(attention || indexer)."""
    indexer, (length, _), pool = layer.indexer, x.shape, layer.config.indexer.pool
    token, groups = np.arange(length), length // pool
    query_latent = layer.query_norm(layer.query_down(x))
    queries = layer.query_up(query_latent).reshape(length, 4, 4)
    kv = layer.kv_up(layer.kv_norm(layer.kv_down(x))).reshape(length, 4, 7)
    logits = jnp.einsum("qhd,khd->hqk", queries, kv[..., :4]) / 2

    x, query_latent = jax.lax.stop_gradient((x, query_latent))
    keys = indexer.key_norm(indexer.key(x))[: groups * pool].reshape(groups, pool, 6)
    gates = jnp.zeros_like(keys)
    if pool > 1:
        gates = indexer.gate(x)[: groups * pool].reshape(keys.shape) + indexer.phase_bias[...]
    keys = (keys * jax.nn.softmax(gates, axis=1)).sum(1)
    dots = jnp.einsum("qhd,kd->qhk", indexer.query(query_latent).reshape(length, 12, 6), keys)
    scores = jnp.einsum("qhk,qh->qk", jax.nn.relu(dots), indexer.weights(x)) / 72**0.5
    complete = (token[:, None] + 1) // pool
    scores = jnp.where(np.arange(groups) < complete, scores, -1e30)
    ranks = jnp.argsort(jnp.argsort(-scores))
    is_chosen = (ranks < 4 // pool) & (np.arange(groups) < complete)
    chosen = jnp.pad(is_chosen.repeat(pool, 1), ((0, 0), (0, length % pool)))
    is_recent = (complete * pool <= token) & (token <= token[:, None])

    shares = jax.nn.softmax(logits, where=chosen | is_recent)
    y = layer.output(jnp.einsum("hqk,khd->qhd", shares, kv[..., 4:]).reshape(length, -1))
    target = jax.lax.stop_gradient(jax.nn.softmax(jnp.where(chosen, logits, -1e30)).mean(0))
    scores = jnp.pad(scores.repeat(pool, 1), ((0, 0), (0, length % pool)))
    log_ratio = jnp.log(target + 1e-30) - jax.nn.log_softmax(jnp.where(chosen, scores, -1e30))
    return y, jnp.where(chosen, target * log_ratio, 0).sum()


def with_gradients(function, layer, x):
    def objective(layer, x):
        y, kl = function(layer, x)
        return jnp.sum(y * normal(9, *y.shape)) + kl, (y, kl)

    grads, results = jax.jit(jax.grad(objective, (0, 1), has_aux=True))(layer, x)
    return results, jax.tree.leaves(grads)


def call(layer, x, segment_ids=None):
    y, stats = layer(x, segment_ids)
    return y, stats.kl_sum


@pytest.mark.parametrize(
    ("config", "length"), [(PLAIN, 4), (POOLED, 13), (PLAIN, 99)], ids=["all", "mask", "gather"]
)
def test_each_form_equals_the_formula_with_the_indexers_loss(config, length, monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.support.MASKED_BLOCK", 4)
    layer, x = layer_of(config), normal(0, length, 8)
    assert_close(with_gradients(call, layer, x), with_gradients(by_formula, layer, x), 5e-5)


def test_a_mesh_gives_one_devices_gradients_for_packed_sequences():
    layer, x = layer_of(EVERYTHING), normal(0, 2, 27, 8)
    ids = np.array([np.repeat([1, 2, 0], [7, 17, 3]), np.repeat([0, 1], [1, 26])])
    expected = with_gradients(partial(call, segment_ids=ids), layer, x)
    with jax.set_mesh(mj.make_mesh(fsdp=2, context=2, tensor=2)):
        assert_close(with_gradients(partial(call, segment_ids=ids), layer, x), expected)


def test_decoding_continues_pools_across_calls_and_padding():
    layer, x = layer_of(EVERYTHING), normal(0, 1, 14, 8)
    cache, outputs = layer.init_cache(1, 14, jnp.float32), []
    for start in range(0, 15, 3):  # The last call overruns the cache.
        piece = np.resize(x[0, start : start + 3], (1, 3, 8))[:, [0, 0, 1, 2]]
        real = np.array([[1, 0, 1, start < 12]])
        y, cache = layer.decode(piece, before := cache, real)
        outputs.append(y[real > 0])
    assert_close(jnp.concatenate(outputs), layer(x)[0][0])
    assert jnp.isnan(layer.decode(piece, before, np.ones_like(real))[0]).all()


def test_memory_is_linear_in_the_length():
    def measure(length):
        gradient = jax.grad(lambda layer, x: sum(map(jnp.sum, call(layer, x))))
        return temporaries(gradient, layer_of(PLAIN), jax.ShapeDtypeStruct((1, length, 8), "f4"))

    assert measure(81920) <= 11 * measure(8192)


def model_of(*kinds, **options):
    config = mj.ModelConfig(
        vocab_size=61, d_model=8, num_layers=5, attention=PLAIN, attention_cycle=kinds, d_dense=4
    )
    return randomized(lambda rngs: mj.Decoder(config, **options, rngs=rngs))


def test_shared_layers_follow_a_replayed_selection():
    """If every token reads only itself, in all layers, no logit depends on an earlier token."""
    model, tokens = model_of("sparse_latent", "sparse_latent_shared"), random_tokens(0, 2, 9)
    tokens[:, -1] = 7
    entries = np.full((2, 9, 3, 4), -1)
    entries[..., 0] = np.arange(9)[:, None]
    logits, stats = model(tokens, replay=mj.Selections(entries=entries), record=True)
    assert_close(logits[0, -1], logits[1, -1])
    np.testing.assert_array_equal(stats.selections.entries, entries)
    assert stats.indexer.kl.shape == (3,)


def test_a_shared_layer_needs_one_that_selects():
    with pytest.raises(mj.InputError, match="layer 0 shares a selection"):
        model_of("sparse_latent_shared", "sparse_latent")
    with pytest.raises(mj.InputError, match="only in a Decoder"):
        layer_of(PLAIN.variant("sparse_latent_shared"))(normal(0, 3, 8))
