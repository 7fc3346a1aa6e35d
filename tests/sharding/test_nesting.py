"""Layers inside a user's shard_map, pmap and vmap, and on meshes that only arrays name."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import moe_jax as mj
from tests.helpers import COMPRESSED, GROUPED, assert_close, normal, random_tokens, tiny_model
from tests.sharding.common import compiled_collectives

X, KEY = normal(0, 4, 12, 16), jax.random.key(3)
SEGMENTS = np.array([[1] * 5 + [2] * 7, [0] * 2 + [1] * 10, [1] * 12, [1] * 8 + [0] * 4])
ROUTER = mj.RouterConfig(8, 2, expert_loss=0.1, jitter=0.1, capacity=mj.Capacity(1.0))
LAYERS = {
    "moe": lambda **options: mj.MoE(16, 8, ROUTER, shared_experts=1, **options),
    "gqa": functools.partial(mj.Attention, 16, GROUPED.attention),
    "csa": functools.partial(mj.CompressedSparseAttention, 16, COMPRESSED),
}


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def build(name, **options):
    return LAYERS[name](rngs=nnx.Rngs(0), **options)


def call(layer, x, segment_ids):
    return layer(x, segment_ids, **({"key": KEY} if isinstance(layer, mj.MoE) else {}))


def results(run, layer):
    def loss(layer, x):
        y, stats = run(layer, x, SEGMENTS)
        return (y * normal(1, *X.shape)).sum() + (stats.aux_loss if stats else 0), (y, stats)

    return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(layer, X))


@functools.cache
def on_one_device(name):
    return jax.device_get(results(call, build(name)))


@pytest.mark.parametrize(
    ("name", "sizes", "tokens", "options"),
    [
        ("moe", {"any": 2}, P("any"), {}),
        ("moe", {"data": 2, "expert": 2, "tensor": 2}, P("data"), {}),
        ("moe", {"fsdp": 2, "expert": 2, "tensor": 2}, P("expert", "tensor"), {"split": True}),
        ("moe", {"data": 2, "expert": 4}, P("data"), {"axis_names": {"data"}}),
        ("moe", {"data": 2, "expert": 2}, P("expert"), {"axis_names": {"expert"}}),
        ("moe", {"expert": 4}, P("expert"), {"check_vma": False, "split": True}),
        ("gqa", {"data": 2, "context": 2, "tensor": 2}, P("data", "context"), {"split": True}),
        ("csa", {"data": 2, "context": 2}, P("data"), {"axis_names": {"data"}}),
    ],
)
def test_inside_a_shard_map(name, sizes, tokens, options):
    layer, options = build(name), dict(options)
    with jax.set_mesh(mesh_of(**sizes)):
        weights = nnx.get_partition_spec(layer) if options.pop("split", False) else P()
        specs = {"in_specs": (weights, tokens, tokens), "out_specs": (tokens, P())}
        found = results(jax.shard_map(call, **specs, **options), layer)
    assert_close(found, on_one_device(name))


def test_a_decoder_inside_a_shard_map():
    model = tiny_model(dataclasses.replace(GROUPED, num_layers=2))
    tokens = random_tokens(0, *SEGMENTS.shape)

    def gradients(model, tokens, segment_ids):
        return nnx.grad(lambda model: mj.lm_loss(model, tokens, segment_ids)[0])(model)

    expected, spec = jax.jit(gradients)(model, tokens, SEGMENTS), P("data", "context")
    with jax.set_mesh(mesh_of(data=2, expert=2, context=2)):
        run = jax.shard_map(gradients, in_specs=(P(), spec, spec), out_specs=P())
        assert_close(jax.jit(run)(model, tokens, SEGMENTS), expected)


@pytest.mark.parametrize("axes", [mj.Axes(batch="i"), mj.Axes(expert="i")])
def test_inside_a_pmap(axes):
    def gradients(layer, x, segment_ids, cotangent):
        def loss(layer):
            y, stats = call(layer, x, segment_ids)
            return 2 * (y * cotangent).sum() + stats.aux_loss

        return jax.lax.pmean(jax.grad(loss)(layer), "i")

    halves = (a.reshape(2, 2, *a.shape[1:]) for a in (X, SEGMENTS, normal(1, *X.shape)))
    found = jax.pmap(gradients, "i", in_axes=(None, 0, 0, 0))(build("moe", axes=axes), *halves)
    found = [leaf[0] for leaf in jax.device_get(jax.tree.leaves(found))]
    assert_close(found, on_one_device("moe")[: len(found)])


def test_stages_with_their_own_weights_keep_their_own_stats():
    config = mj.RouterConfig(8, 2)
    stages = jax.vmap(lambda key: mj.MoE(16, 8, config, rngs=nnx.Rngs(key)))(jax.random.split(KEY))

    def run(stage, x):
        y, stats = jax.tree.map(lambda w: w[0], stage)(x)
        return y, stats.counts[None]

    halves = [run(jax.tree.map(lambda w: w[i:], stages), X[2 * i :][:2]) for i in range(2)]  # noqa: B023
    with jax.set_mesh(mesh_of(stage=2)):
        found = jax.jit(jax.shard_map(run, in_specs=P("stage"), out_specs=P("stage")))(stages, X)
    assert_close(found, jax.tree.map(lambda *parts: np.concatenate(parts), *halves))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_inside_a_vmap_over_a_mesh_axis(kind):
    def gradients(moe, x, **options):
        return jax.grad(lambda moe: jax.vmap(lambda x: moe(x)[0], **options)(x).var())(moe)

    def layer():
        return mj.MoE(16, 8, mj.RouterConfig(8, 2), rngs=nnx.Rngs(0))

    x = X.reshape(2, 4, 6, 16)
    expected = gradients(layer(), x)
    with jax.set_mesh(mesh_of(kind, data=2, expert=4)):
        options = {"spmd_axis_name": "data"} if kind == AxisType.Auto else {}
        run = jax.jit(functools.partial(gradients, **options))
        assert_close(run(layer(), jax.device_put(x, P("data"))), expected)
        if options:
            with pytest.raises(mj.InputError, match="vmap has taken the axis 'expert'"):
                gradients(layer(), X, spmd_axis_name="expert")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_mesh_of_a_with_statement_or_of_the_weights_keeps_experts_apart():
    def run(moe):
        return call(moe, X, SEGMENTS)[0]

    expected = run(build("moe"))
    with mj.make_mesh(expert=4):
        moe = build("moe")
        chex.assert_shape(moe.experts.up[...].addressable_data(0), (2, 16, 8))
        assert_close(run(moe), expected)
    assert_close(run(moe), expected)
    sent = compiled_collectives(run, moe)
    assert sent and all(collective.shape[-3:] != (8, 16, 8) for collective in sent)


def test_axes_without_a_role_are_never_passed_over():
    moe, mesh = build("moe"), mesh_of(data=2, model=4)
    with jax.set_mesh(mesh):
        with pytest.raises(mj.InputError, match=r"axes \(model\) are not make_mesh's"):
            call(moe, X, None)
        specs = jax.tree.map(lambda w: P("model") if w.ndim == 3 else P(), moe)
        with pytest.raises(mj.InputError, match="your shard_map cut a weight"):
            jax.shard_map(call, in_specs=(specs, P(), P()), out_specs=P())(moe, X, SEGMENTS)
        placed = jax.device_put(moe, specs)
    with pytest.warns(UserWarning, match=r"all the weights, as the mesh's axes \(model\)"):
        jax.eval_shape(lambda: call(placed, X, None))
