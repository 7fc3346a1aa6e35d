"""Layers on meshes that users make, and the meshes that are refused."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

import moe_jax as mj
from tests.helpers import COMPRESSED, GROUPED, V4, assert_close, loss_and_grads, normal
from tests.sharding.common import SEGMENTS, TOKENS, mesh_of

ROUTER = mj.RouterConfig(8, 2, expert_loss=0.1, bias_update="sign", jitter=0.1)
X, KEY = normal(0, 4, 12, 16), jax.random.key(0)
AXIS_TYPES = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def own_mesh(axis_type, **sizes):
    return jax.set_mesh(
        jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))
    )


def train_two_steps(axes, x):
    moe = mj.MoE(16, 8, ROUTER, shared_experts=1, axes=axes, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(moe, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(moe, optimizer, x, key):
        def loss(moe):
            y, stats = moe(x, key=key)
            return (y**2).mean() + stats.aux_loss, stats

        grads, stats = nnx.grad(loss, has_aux=True)(moe)
        optimizer.update(moe, grads)
        moe.update_bias(stats)

    for seed in range(2):
        step(moe, optimizer, x, jax.random.key(seed))
    return moe, moe(x, train=False)[0]


@pytest.fixture(scope="module")
def on_one_device():
    return jax.device_get(jax.tree.leaves(train_two_steps(None, X)))


@AXIS_TYPES
@pytest.mark.parametrize(
    ("axes", "spec"),
    [
        (mj.Axes(batch=("dp", "ep"), expert="ep"), jax.P(("dp", "ep"))),
        (mj.Axes(batch="dp", fsdp="dp", expert=("ep", "mp")), jax.P("dp", "ep", "mp")),
        (mj.Axes(batch="ep", fsdp=("dp", "ep"), expert="mp", tensor="mp"), jax.P()),
    ],
)
def test_a_users_loop(axis_type, axes, spec, on_one_device):
    with own_mesh(axis_type, dp=2, ep=2, mp=2):
        x = jax.device_put(X, spec)
        moe, y = train_two_steps(axes, x)
        wanted = mj.weight_shardings(moe, axes).experts.gate.get_raw_value()
    assert_close(jax.tree.leaves((moe, y)), on_one_device)
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    assert moe.experts.gate[...].sharding.is_equivalent_to(wanted, 3)
    assert not wanted.is_fully_replicated


@AXIS_TYPES
def test_attention_where_tensor_comes_before_context(axis_type):
    def run(axes, x):
        return mj.CompressedSparseAttention(16, COMPRESSED, axes=axes, rngs=nnx.Rngs(0))(
            x, SEGMENTS
        )

    x = normal(0, 3, 37, 16)
    expected = run(None, x)
    with own_mesh(axis_type, tp=2, cp=4):
        assert_close(run(mj.Axes(context="cp", tensor="tp", zigzag=True), x), expected)


def test_a_decoder_on_an_explicit_mesh():
    def run(axes, tokens):
        model = mj.Decoder(dataclasses.replace(GROUPED, num_layers=2), axes=axes, rngs=nnx.Rngs(0))
        new = mj.generate(model, [[1, 2, 3], [4]], max_new_tokens=3)
        return loss_and_grads(model, tokens), model(tokens), mj.token_logprobs(model, tokens), new

    tokens = TOKENS[:2, :12]
    expected = run(None, tokens)
    with own_mesh(AxisType.Explicit, a=2, b=2, c=2):
        axes = mj.Axes(fsdp="a", expert="a", context="b", tensor="c", zigzag=True)
        assert_close(run(axes, jax.device_put(tokens, jax.P("a", "b"))), expected)


@AXIS_TYPES
def test_route_takes_sharded_logits(axis_type):
    config = mj.RouterConfig(16, 2, expert_loss=0.1, capacity=mj.Capacity(0.5))
    expected = mj.route(X, config)
    with own_mesh(axis_type, dp=4, cp=2):
        assert_close(mj.route(jax.device_put(X, jax.P("dp", "cp")), config), expected)


def test_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return nnx.bridge.to_linen(mj.MoE, 16, 8, mj.RouterConfig(8, 2))(x)[0]

    def run():
        variables = Model().init(KEY, X)
        return jax.tree.leaves(jax.grad(lambda v: Model().apply(v, X).var())(variables))

    expected = run()
    with mesh_of("data=2 expert=4")[0]:
        assert_close(run(), expected)


def moe(axes=None):
    return mj.MoE(16, 6, ROUTER, axes=axes, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"expert": 3}, r"\(expert=3\) needs 3 devices.* the 8 "),
        ({"data": 4, "tensor": 4}, r"\(data=4, tensor=4\) needs 16 devices.* the 8 "),
        ({"fsdp": 0}, "fsdp must be an integer of at least 1"),
    ],
)
def test_a_mesh_that_does_not_fit_the_devices(sizes, message):
    with pytest.raises(mj.InputError, match=message):
        mj.make_mesh(**sizes)


@pytest.mark.parametrize(
    ("config", "mesh", "message"),
    [
        (GROUPED, "expert=8", r"\(expert=8\) must divide num_experts \(4\)"),
        (GROUPED, "tensor=8", r"\(tensor=8\) must divide num_heads \(4\)"),
        (V4, "tensor=4", r"\(tensor=4\) must divide output_groups \(2\)"),
        (dataclasses.replace(GROUPED, d_expert=6), "tensor=4", r"must divide d_expert \(6\)"),
        (dataclasses.replace(GROUPED, d_model=12), "fsdp=8", r"must divide d_model \(12\)"),
    ],
)
def test_a_mesh_that_does_not_fit_the_model(config, mesh, message):
    with mesh_of(mesh)[0], pytest.raises(mj.InputError, match=message):
        jax.eval_shape(lambda: mj.Decoder(config, rngs=nnx.Rngs(0)))


def test_meshes_that_cannot_be_used():
    plain, named = moe(), moe(mj.Axes(expert="ep"))
    with own_mesh(AxisType.Auto, dp=8):
        with pytest.raises(mj.InputError, match="'ep' as expert, and the mesh's axes are dp"):
            named(X)
        with pytest.raises(mj.InputError, match="not make_mesh's"):
            plain(X)
    mixed = jax.make_mesh((2, 4), ("dp", "ep"), (AxisType.Auto, AxisType.Explicit))
    with jax.set_mesh(mixed), pytest.raises(mj.InputError, match="mixes axis types"):
        named(X)
    with mesh_of("tensor=4")[0], pytest.raises(mj.InputError, match=r"d_expert \(6\)"):
        plain(X)
    with pytest.raises(mj.InputError, match="only one of batch, context and tensor"):
        mj.Axes(batch="x", tensor="x")
    with mesh_of("expert=8")[0], pytest.raises(mj.InputError, match=r"replay must lie"):
        plain(X, replay=np.full((4, 12, 2), 8), train=False)


def test_an_activation_that_mixes_channels_is_refused_under_tensor_parallelism():
    def layer(activation):
        return mj.MoE(16, 8, mj.RouterConfig(4, 2), activation=activation, rngs=nnx.Rngs(0))

    with mesh_of("tensor=2")[0]:
        jax.eval_shape(layer(lambda gate, up: jax.nn.gelu(gate) * up), X)
        with pytest.raises(mj.InputError, match="must be elementwise"):
            layer(lambda gate, up: jax.nn.softmax(gate) * up)(X)


def test_route_inside_a_users_shard_map_sees_one_shard():
    configs = (
        mj.RouterConfig(16, 2, select="sinkhorn", capacity=mj.Capacity(0.5)),
        mj.RouterConfig(16, 2, bias_update="micro_batch_quantile"),
    )

    def weights(logits):
        return sum(mj.route(logits, config)[0].weights for config in configs)

    expected = np.concatenate([weights(half) for half in np.split(X, 2)])
    with own_mesh(AxisType.Auto, dp=2):
        sharded = jax.shard_map(weights, in_specs=jax.P("dp"), out_specs=jax.P("dp"))
        assert_close(jax.jit(sharded)(X), expected)


def test_shardings_follow_a_modules_axes_and_fit_factored_state():
    axes = mj.Axes(batch="data", expert="model")
    with own_mesh(AxisType.Auto, data=2, model=4):
        layers = nnx.List([moe(axes)])
        assert mj.weight_shardings(layers)[0].experts.up.get_raw_value().spec == jax.P("model")
        mj.add_lora(layers, mj.LoRAConfig(2), rngs=nnx.Rngs(0))
        assert layers[0].experts.up_adapter.left[...].addressable_data(0).shape == (2, 16, 2)
        optimizer = nnx.Optimizer(layers, optax.adafactor(1e-3), wrt=nnx.Param)
        jax.device_put(optimizer, mj.weight_shardings(optimizer, axes))


def test_a_cache_stays_split_on_an_explicit_mesh():
    with own_mesh(AxisType.Explicit, data=4, expert=2):
        model = mj.Decoder(dataclasses.replace(GROUPED, num_layers=1), rngs=nnx.Rngs(0))
        cache = model.init_cache(8, 16)
        _, after = jax.eval_shape(mj.Decoder.decode, model, np.ones((8, 1), int), cache)
    rows = {leaf.sharding.spec[0] for leaf in jax.tree.leaves((cache, after))}
    assert rows == {("data", "expert")}
    with pytest.raises(mj.InputError, match=r"under its jax\.set_mesh"):
        model(TOKENS)
