"""Subclasses, replacements and the public parts, alone, in a Decoder and on a mesh."""

import dataclasses
import runpy
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import GROUPED, assert_close, normal, random_tokens, randomized, value_and_grads

X, ROUTER = normal(0, 8, 6, 16), mj.RouterConfig(8, 2, expert_loss=0.1)
SEGMENTS = np.array([[1, 1, 1, 2, 2, 0]] * 8)
EXAMPLES = Path(__file__).parents[2] / "examples"


def on(**sizes):
    return jax.set_mesh(mj.make_mesh(**sizes))


def mixture(routing, outputs):
    """Of every expert's [..., experts, d] outputs."""
    shares = (jax.nn.one_hot(routing.experts, outputs.shape[-2]) * routing.weights[..., None]).sum(
        -2
    )
    return (shares[..., None] * outputs).sum(-2)


def every_expert(experts, x):
    def project(name, x):
        bias = getattr(experts, f"{name}_bias")
        y = jnp.einsum("...ea,eab->...eb", x, getattr(experts, name)[...])
        return y if bias is None else y + bias[...]

    x = jnp.repeat(x[..., None, :], 8, axis=-2)
    up = project("up", x)
    hidden = jax.nn.relu(up) if experts.gate is None else jax.nn.silu(project("gate", x)) * up
    return project("down", hidden)


class Squashed(mj.Experts):
    def __call__(self, rows, plan):
        return jnp.tanh(super().__call__(2 * rows, plan))


class OneMatrix(nnx.Module):
    def __init__(self, rngs):
        self.kernel = nnx.Param(rngs.params.normal((8, 16, 16)))

    def __call__(self, rows, plan):
        return jnp.sin(mj.grouped_matmul(rows, self.kernel[...], plan.group_sizes))


@pytest.mark.parametrize("sizes", [{}, {"expert": 4, "tensor": 2}, {"expert": 8}])
@pytest.mark.parametrize("kind", ["subclass", "replacement"])
def test_other_experts(kind, sizes):
    def build(rngs):
        moe = mj.MoE(16, 8, ROUTER, rngs=rngs)
        own = Squashed(16, 8, 8, biases=True, rngs=rngs) if kind == "subclass" else OneMatrix(rngs)
        moe.experts = own
        return moe

    def by_hand(moe, x):
        if kind == "subclass":
            return mixture(moe.router(x)[0], jnp.tanh(every_expert(moe.experts, 2 * x)))
        outputs = jnp.einsum("bsa,ead->bsed", x, moe.experts.kernel[...])
        return mixture(moe.router(x)[0], jnp.sin(outputs))

    moe, x = randomized(build), X + 2  # The offset skews the routing, which takes several rounds.
    expected = value_and_grads(by_hand, moe, x)
    with on(**sizes):
        assert_close(value_and_grads(lambda moe, x: moe(x)[0], moe, x), expected)
        if "expert" in sizes:
            assert all(
                x.spec[0] == "expert" for x in jax.tree.leaves(mj.weight_shardings(moe.experts))
            )


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "expert": 2, "tensor": 2}])
def test_plain_experts_in_a_latent_space(sizes):
    options = {"gated": False, "activation": jax.nn.relu, "d_latent": 4, "biases": True}
    moe = randomized(lambda rngs: mj.MoE(16, 8, ROUTER, shared_experts=1, **options, rngs=rngs))
    chex.assert_shape(moe.experts.up[...], (8, 4, 8))

    def by_hand(moe, x):
        routed = mixture(
            moe.router(x)[0], every_expert(moe.experts, x @ moe.latent_down.kernel[...])
        )
        shared = jax.nn.relu(x @ moe.shared.up.kernel[...]) @ moe.shared.down.kernel[...]
        return routed @ moe.latent_up.kernel[...] + shared

    expected = value_and_grads(by_hand, moe, X)
    with on(**sizes):
        assert_close(value_and_grads(lambda moe, x: moe(x)[0], moe, X), expected)


def test_an_activation_set_later_is_applied_to_the_gate():
    first = mj.MoE(16, 8, ROUTER, activation=jax.nn.leaky_relu, rngs=nnx.Rngs(0))
    later = mj.MoE(16, 8, ROUTER, rngs=nnx.Rngs(0))
    later.experts.activation = jax.nn.leaky_relu
    assert_close(later(X)[0], first(X)[0], 0)


@pytest.mark.parametrize("sizes", [{}, {"data": 2, "expert": 2, "context": 2}])
def test_the_users_routing(sizes):
    moe = randomized(lambda rngs: mj.MoE(16, 8, ROUTER, rngs=rngs))
    experts = np.argsort(normal(1, 8, 6, 9))[..., :3] - 1
    kept = np.where(SEGMENTS[..., None] > 0, experts, -1)

    def by_hand(x, weights):
        return mixture(mj.Routing(kept, weights), every_expert(moe.experts, x))

    def call(x, weights):
        return moe(x, SEGMENTS, routing=mj.Routing(experts, weights), record=True)

    expected = value_and_grads(by_hand, X, weights := normal(2, 8, 6, 3))
    with on(**sizes):
        assert_close(value_and_grads(lambda *a: call(*a)[0], X, weights), expected)
        stats = call(X, weights)[1]
    chex.assert_trees_all_equal(np.asarray(stats.choices), kept.astype(np.int32))
    assert stats.counts.tolist() == np.bincount(kept[kept >= 0]).tolist() and stats.aux_loss == 0
    with pytest.raises(mj.InputError, match=r"routing\.experts must lie in \[-1, 8\)"):
        moe(X, routing=mj.Routing(experts + 1, weights))


def test_recorded_choices_replay():
    moe = mj.MoE(16, 8, ROUTER, rngs=nnx.Rngs(0))
    choices = moe(X[0], record=True)[1].choices
    chex.assert_trees_all_equal(choices, moe.router(X[0])[0].experts)
    chex.assert_trees_all_equal(moe(-X[0], replay=choices, record=True)[1].choices, choices)
    assert moe(X[0])[1].choices is None


@pytest.mark.parametrize("axis", [(), "expert"])
def test_the_functions_fit_each_other(axis):
    kernel, matrices = normal(1, 16, 8), normal(2, 8, 16, 5)

    def layer(x, matrices):
        routing, _ = mj.route(x @ kernel, ROUTER)
        rows, plan = mj.dispatch(x, routing, axis)
        return mj.combine(mj.grouped_matmul(rows, matrices, plan.group_sizes), plan)

    def by_hand(x, matrices):
        return mixture(mj.route(x @ kernel, ROUTER)[0], jnp.einsum("bsa,ead->bsed", x, matrices))

    expected, spec = value_and_grads(by_hand, X, matrices), jax.P("expert")
    with on(expert=4):
        run = jax.shard_map(layer, in_specs=spec, out_specs=spec) if axis else layer
        assert_close(value_and_grads(run, X, matrices), expected)


class Doubled(mj.Attention):
    def __call__(self, x, segment_ids=None):
        y, stats = super().__call__(x, segment_ids)
        return 2 * y, stats


class Halved(mj.Router):
    def forward(self, x, ctx, cache):
        routing, stats, cache = super().forward(x, ctx, cache)
        return dataclasses.replace(routing, weights=routing.weights / 2), stats, cache


class Negated(mj.Experts):
    def __call__(self, rows, plan):
        return -super().__call__(rows, plan)


def test_subclasses_run_in_a_decoder_in_training_and_decoding(tmp_path):
    def replace(block, rngs, attention, router, experts):
        block.attention = attention(16, GROUPED.attention, rngs=rngs)
        block.ffn.router = router(16, GROUPED.router, rngs=rngs)
        block.ffn.experts = experts(16, 12, 4, rngs=rngs)

    def edited(*classes):
        model = mj.Decoder(GROUPED, rngs=nnx.Rngs(0))
        model.edit_layers(lambda block, rngs: replace(block, rngs, *classes), rngs=nnx.Rngs(1))
        return model

    model, plain = edited(Doubled, Halved, Negated), edited(mj.Attention, mj.Router, mj.Experts)
    block, tokens = plain.layers.period[0], random_tokens(0, 2, 7)
    block.attention.output.kernel[...] *= 2
    block.ffn.experts.down[...] *= -0.5
    expected = plain(tokens)
    assert_close(model.decode(tokens, model.init_cache(2, 8))[0], expected[0])
    with on(expert=2, tensor=2):
        assert_close(model(tokens), expected)

    with pytest.raises(mj.InputError, match=r"cannot export .*\.attention is your own Doubled"):
        mj.save_pretrained(model, tmp_path / "out")
    block.attention = mj.Attention(16, GROUPED.attention, rngs=nnx.Rngs(0))
    with pytest.raises(mj.InputError, match="edit_layers"):
        plain(tokens)
    alone = Doubled(16, GROUPED.attention, rngs=nnx.Rngs(0))
    assert_close(alone.decode(X, alone.init_cache(8, 6, X.dtype))[0], 2 * block.attention(X)[0])


def test_a_router_of_another_class_needs_no_stats():
    class First(nnx.Module):
        def __call__(self, x, ctx):
            return mj.Routing(jnp.zeros_like(x[..., :1], int), x[..., :1]), None

    moe = mj.MoE(16, 8, ROUTER, rngs=nnx.Rngs(0))
    moe.router = First()
    y, stats = moe(X, SEGMENTS)
    assert_close(y, X[..., :1] * every_expert(moe.experts, X)[:, :, 0] * (SEGMENTS > 0)[..., None])
    assert stats.counts[0] == 40


def test_a_router_that_counts_its_capacity_on_one_device_loses_no_more():
    config = dataclasses.replace(ROUTER, capacity=mj.Capacity(1.0))

    class Local(nnx.Module):
        def __call__(self, x, ctx):
            return mj.route(x[..., :8], config)[0], None

    moe = mj.MoE(16, 8, ROUTER, rngs=nnx.Rngs(0))
    moe.router = Local()
    expected = np.concatenate([moe(part)[0] for part in np.split(X, 4)])
    with on(expert=4):
        assert_close(moe(X)[0], expected)


def test_state_that_would_be_lost_is_refused():
    class Dropping(mj.Layer):
        def create_weights(self, init):
            self.dropout = nnx.Dropout(0.5, rngs=init.rngs)

        def forward(self, x, ctx, cache):
            return self.dropout(x), None, cache

    layer = Dropping(16, rngs=nnx.Rngs(0))
    with pytest.raises(mj.InputError, match="Dropping changed its own state"):
        layer(X)
    assert_close(nnx.view(layer, deterministic=True)(X)[0], X, 0)


def run_example(name):
    assert len((EXAMPLES / name).read_text("utf-8").splitlines()) < 60
    return runpy.run_path(str(EXAMPLES / name))


def test_the_example_of_a_new_attention():
    example = run_example("new_attention.py")
    assert_close(example["new"].logprobs, example["logprobs"][:, -4:])
    model, tokens = example["model"], random_tokens(0, 1, 11)
    alone = model(tokens[:, 4:])[0]
    with on(expert=2, context=2, tensor=2):
        assert_close(np.asarray(model(tokens, [[1] * 4 + [2] * 7])[0])[:, 4:], alone)


def test_the_example_of_a_users_shard_map():
    example = run_example("own_shard_map.py")
    assert_close(example["on_the_mesh"], example["on_one_device"])
