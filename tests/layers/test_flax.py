"""Flax's and JAX's own conventions, on our layers."""

import dataclasses
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P

import moe_jax as mj
from tests.helpers import COMPRESSED, GROUPED, V4, assert_close, normal, random_tokens

X, ROUTER = normal(0, 2, 9, 16), mj.RouterConfig(8, 2, expert_loss=0.1)
LATENT = mj.LatentAttentionConfig(num_heads=2, kv_rank=8, head_dim=4, rope_dim=4, value_dim=4)
LAYERS = {
    "moe": lambda **options: mj.MoE(16, 8, ROUTER, shared_experts=1, biases=True, **options),
    "gqa": lambda **options: mj.Attention(16, GROUPED.attention, **options),
    "mla": lambda **options: mj.LatentAttention(16, LATENT, **options),
    "csa": lambda **options: mj.CompressedSparseAttention(16, COMPRESSED, **options),
}
EACH_LAYER = pytest.mark.parametrize("name", LAYERS)


def build(name="moe", **options):
    return LAYERS[name](**{"rngs": nnx.Rngs(0), **options})


def assert_lie_as(arrays, shardings):
    pairs = list(zip(jax.tree.leaves(arrays), jax.tree.leaves(shardings), strict=True))
    assert any(not sharding.is_fully_replicated for _, sharding in pairs)
    for array, sharding in pairs:
        assert array.sharding.shard_shape(array.shape) == sharding.shard_shape(array.shape)


def test_flax_reads_the_true_sharding():
    def model():  # Tensor divides neither the vocabulary nor the key heads.
        attention = dataclasses.replace(GROUPED.attention, num_kv_heads=1)
        return mj.Decoder(dataclasses.replace(GROUPED, attention=attention), rngs=nnx.Rngs(0))

    mesh = mj.make_mesh(fsdp=2, expert=2, tensor=2)
    with jax.set_mesh(mesh):
        state = nnx.state(real := model())
        optimizer = nnx.Optimizer(real, optax.adam(1e-3), wrt=nnx.Param)
    experts = nnx.get_partition_spec(state).layers.period[0].ffn.experts
    assert experts.up.get_value() == P(None, "expert", "fsdp", "tensor")
    assert_lie_as(state, nnx.get_named_sharding(state, mesh))
    assert_lie_as(
        state, [x.sharding for x in jax.tree.leaves(nnx.get_abstract_model(model, mesh)[1])]
    )
    moments = nnx.state(optimizer).opt_state[0].mu
    assert_lie_as(nnx.state(real, nnx.Param), nnx.get_named_sharding(moments, mesh))
    chex.assert_trees_all_equal_structs(state, nnx.state(nnx.eval_shape(model)))


def test_a_layer_made_without_a_mesh_names_its_axes():
    moe, mesh = build(), mj.make_mesh(expert=4, tensor=2)
    moe.experts.up = nnx.Param(moe.experts.up[...])
    placed = jax.device_put(moe, nnx.get_named_sharding(moe, mesh))
    chex.assert_shape(placed.experts.up[...].addressable_data(0), (2, 16, 4))
    with jax.set_mesh(mesh):
        assert_lie_as(placed, mj.weight_shardings(moe))


def test_logical_axis_rules():
    expected = build()(X)
    rules = ("batch", "dp"), ("expert", "tensor"), ("tensor", "mp"), ("embed", None)
    mesh = jax.make_mesh((2, 2, 2), ("dp", "tensor", "mp"), (jax.sharding.AxisType.Auto,) * 3)
    with jax.set_mesh(mesh), nnx.logical_axis_rules(rules):
        moe = build()
        assert nnx.get_partition_spec(moe).experts.up.get_value() == P("tensor", None, "mp")
        assert moe.experts.up[...].sharding.spec == P("tensor", None, "mp")
        assert_close(moe(X), expected)


def test_linen_variables_and_other_modules_weights():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.ones, (None, "data"))
            y, _ = nnx.bridge.to_linen(mj.MoE, 16, 8, ROUTER, name="moe")(x)
            return linen.Dense(4, kernel_init=init, name="head")(y)

    with jax.set_mesh(mj.make_mesh(data=2, expert=4)):
        variables = jax.eval_shape(Model().init, jax.random.key(0), X)
        assert linen.get_partition_spec(variables)["params"]["moe"]["experts"]["up"] == P("expert")
        found = mj.weight_shardings(variables)["params"]
        assert found["moe"]["experts"]["up"].value.spec == P("expert")
        assert found["head"]["kernel"].value.spec == P(None, "data")

        both = nnx.List([build(), nnx.Linear(16, 8, rngs=nnx.Rngs(0))])
        both[1].kernel.set_value(jax.device_put(both[1].kernel[...], P("data")))
        assert mj.weight_shardings(both)[1].kernel.get_value().spec == P("data")


def test_tabulate():
    found, wide = [], {"console_kwargs": {"width": 300}}
    model = mj.Decoder(dataclasses.replace(V4, num_layers=1, mtp=False), rngs=nnx.Rngs(0))
    for module, x in ((build(), X), (model, random_tokens(0, 1, 6))):
        jax.eval_shape(lambda module: found.append(nnx.tabulate(module, x, **wide)), module)  # noqa: B023
    assert "[8,16,8]" in found[0] and "HyperConnection" in found[1]


def test_the_noise_stream_and_views():
    config = dataclasses.replace(ROUTER, jitter=0.5)
    moe, keyless = (mj.MoE(16, 8, config, rngs=nnx.Rngs(0, **x)) for x in ({"noise": 1}, {}))
    first, second = (nnx.jit(lambda moe: moe(X)[0])(moe) for _ in range(2))
    assert abs(first - second).max() > 1e-3
    assert_close(
        keyless(X, rngs=nnx.Rngs(noise=2))[0], keyless(X, key=nnx.Rngs(noise=2).noise())[0]
    )
    assert_close(nnx.view(moe, deterministic=True)(X)[0], keyless(X, train=False)[0], 0)
    assert not nnx.state(keyless, nnx.RngState)
    with pytest.raises(mj.InputError, match="noise"):
        keyless(X)

    config, tokens = dataclasses.replace(GROUPED, router=config), random_tokens(0, 1, 6)
    model = mj.Decoder(dataclasses.replace(config, num_layers=1), rngs=nnx.Rngs(0, noise=1))
    assert (model(tokens)[0] != model(tokens)[0]).any()


@EACH_LAYER
def test_kernel_init_and_dtype(name):
    layer = build(name, kernel_init=nnx.initializers.orthogonal(), dtype=jnp.bfloat16)
    matrices = [w for path, w in nnx.to_flat_state(nnx.state(layer)) if "bias" not in path[-1]]
    for w in (np.asarray(w[...]) for w in matrices if w.ndim > 1):
        singular_values = np.linalg.svd(w, compute_uv=False)
        assert_close(singular_values, np.ones_like(singular_values))
    chex.assert_type(jax.eval_shape(layer, X)[0], jnp.bfloat16)


@pytest.mark.parametrize("name", ["moe", "gqa"])
def test_inputs_of_any_rank(name):
    layer = build(name)
    y = layer(X)[0]
    assert_close(layer(X[0])[0], y[0])
    assert_close(layer(X[0, 0])[0], y[0, 0])
    assert_close(layer(X[:, None], np.ones((2, 1, 9), int))[0], y[:, None])
    with jax.set_mesh(mj.make_mesh(data=2, expert=2)):
        assert_close(layer(X[0])[0], y[0])


def test_stats_add_up_with_sum():
    model = mj.Decoder(dataclasses.replace(V4, num_layers=2), rngs=nnx.Rngs(0))
    tokens = random_tokens(0, 1, 6)
    for shapes in jax.eval_shape(
        lambda: (mj.lm_loss(model, tokens)[1], mj.count_totals(model, tokens))
    ):
        ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
        for part in (ones, getattr(ones, "indexer", ones)):
            chex.assert_trees_all_equal(sum([part] * 3), jax.tree.map(lambda x: 3 * x, part))


@pytest.mark.parametrize("config", [GROUPED, V4, dataclasses.replace(GROUPED, attention=LATENT)])
def test_strict_promotion(config):
    def everything():
        model = mj.Decoder(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        mj.add_lora(model, mj.LoRAConfig(2), rngs=nnx.Rngs(1))
        tokens = random_tokens(0, 2, 10)
        train = nnx.grad(lambda model: mj.lm_loss(model, tokens, tokens > 0), has_aux=True)
        grads, stats = train(model)
        model.update_bias(stats)
        new = mj.generate(model, [[1, 2]], max_new_tokens=2)
        return grads, stats.aux_loss, stats.cross_entropy, new, mj.token_logprobs(model, tokens)

    mesh = jax.set_mesh(mj.make_mesh(expert=4 if config is GROUPED else 1))
    with mesh, jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        chex.assert_shape(jax.eval_shape(everything)[-1], (2, 9))


@pytest.mark.parametrize(("name", "experts"), [("moe", 1), ("moe", 8), ("gqa", 2), ("csa", 1)])
def test_forward_mode_and_second_order(name, experts):
    direction = normal(1, *X.shape)

    def curvature(layer):
        def loss(x):
            return (layer(x)[0] ** 2).sum()

        def slope(x):
            return jax.jvp(loss, (x,), (direction,))[1]

        twice_reverse = jax.grad(lambda x: (jax.grad(loss)(x) * direction).sum())
        return jax.jit(lambda: (jax.grad(slope)(X), twice_reverse(X)))()

    with jax.set_mesh(mj.make_mesh(expert=experts)):
        assert_close(*curvature(build(name, implementation="reference")), 1e-4)
        with pytest.raises(mj.InputError, match='implementation="reference"'):
            curvature(build(name))


def test_every_public_name_is_documented():
    for name in mj.__all__:
        found = getattr(mj, name)
        own = vars(found).get("__doc__") if inspect.isclass(found) else found.__doc__
        assert own and not own.startswith(f"{name}("), name
