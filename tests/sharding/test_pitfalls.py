"""What a mesh could change without raising: the strength of a loss, and how ties fall."""

import dataclasses
from functools import cache, partial

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import COMPRESSED, assert_close, normal, randomized
from tests.sharding.common import SEGMENTS, mesh_of

X = normal(0, 3, 37, 16)


@cache
def balance_losses(mesh):
    """Each scope's loss alone, and the gradient that it gives the router's matrix."""
    context, axes = mesh_of(mesh)

    def router(scope):
        config = mj.RouterConfig(8, 2, expert_loss=1.0, loss_scope=scope)
        return randomized(lambda rngs: mj.Router(16, config, axes=axes, rngs=rngs))

    @jax.jit
    def measure(router):
        loss, grads = nnx.value_and_grad(lambda r: r(X, segment_ids=SEGMENTS)[1].aux_loss)(router)
        return loss, grads["kernel"][...]

    with context:
        scopes = "batch", "all_layers", "sequence", "micro_batch"
        return {scope: jax.device_get(measure(router(scope))) for scope in scopes}


@pytest.mark.parametrize("mesh", ["tensor=4", "context=4 zigzag", "expert=2 context=2 tensor=2"])
def test_each_scopes_loss_is_as_strong_as_on_one_device(mesh):
    assert all(abs(gradient).max() > 1e-3 for _, gradient in balance_losses("").values())
    assert_close(balance_losses(mesh), balance_losses(""))


@pytest.mark.parametrize("mesh", ["context=8", "context=2 tensor=2 zigzag"])
def test_tied_index_scores_choose_the_entries_that_the_reference_does(mesh):
    def output(**options):
        attention = randomized(
            lambda rngs: mj.CompressedSparseAttention(16, COMPRESSED, rngs=rngs, **options)
        )
        attention.indexer.query.kernel[...] *= 0  # Every score is then zero.
        return np.asarray(attention(X, SEGMENTS)[0])

    expected = output(implementation="reference")
    context, axes = mesh_of(mesh)
    with context:
        assert_close(output(axes=axes), expected)


@pytest.mark.parametrize("mesh", ["tensor=4", "expert=2 tensor=2"])
@pytest.mark.parametrize("kind", ["moe", "attention", "compressed"])
def test_a_weight_that_the_user_replaced_is_split_like_the_old_one(kind, mesh):
    grouped = mj.AttentionConfig(num_heads=4, num_kv_heads=4, head_dim=4, sink=True)
    compressed = dataclasses.replace(COMPRESSED, kind="window", output_groups=4)
    build = {
        "moe": partial(mj.MoE, 16, 8, mj.RouterConfig(4, 2), shared_experts=1, biases=True),
        "attention": partial(mj.Attention, 16, grouped),
        "compressed": partial(mj.CompressedSparseAttention, 16, compressed),
    }[kind]
    layer, x = randomized(lambda rngs: build(rngs=rngs)), normal(0, 2, 8, 16)
    expected = layer(x)[0]
    with mesh_of(mesh)[0]:
        shardings = jax.tree.leaves(mj.weight_shardings(layer))
        for _, part in nnx.iter_modules(layer):
            for name, weight in list(vars(part).items()):
                if isinstance(weight, nnx.Param):
                    setattr(part, name, nnx.Param(weight[...]))
        assert_close(layer(x)[0], expected)
        assert jax.tree.leaves(mj.weight_shardings(layer)) == shardings
