import base64
import dataclasses
import functools
import io

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from tests.helpers import GROUPED, V4, assert_close, loss_and_grads, random_tokens, tiny_model
from tests.rl.agreement import sample

# A dense layer, then a period of two: both fields skip layers, in the prefix and in the scan.
MIXED = dataclasses.replace(
    V4,
    num_layers=5,
    attention_prefix=("window",),
    attention_cycle=("sparse", "window"),
    dense_layers=(0,),
    d_dense=8,
    hash_layers=0,
    hyper_connections=None,
    mtp=False,
)


@functools.cache
def recorded():
    """One row stops early, and one prompt is read in two chunks."""
    options = {"record": True, "prefill_chunk": 16, "stop_tokens": [50]}
    generation, rollouts = sample(tiny_model(MIXED), [21, 3, 17], 8, **options)
    assert generation.lengths.min() < generation.lengths.max() == 8
    return jax.device_get(generation.selections), rollouts


def perturbed():
    def perturb(path, x):
        name = jax.tree_util.keystr(path)
        return -x if "kernel" in name and ("router" in name or "indexer" in name) else x

    return jax.tree.map_with_path(perturb, tiny_model(MIXED))


def forward(model, replay=None):
    """Always with a replay, so that there is one program. Without one, it has only gaps."""
    selections, rollouts = recorded()
    replay = replay or jax.tree.map(lambda x: np.full_like(x, -1), selections)
    logits, stats = model(rollouts.tokens, rollouts.segment_ids, replay=replay, record=True)
    return np.asarray(logits), jax.device_get(stats)


def assert_equal(actual, expected):
    chex.assert_trees_all_equal(actual, expected)


def test_decoding_records_what_a_forward_pass_chooses():
    selections, rollouts = recorded()
    logits, stats = forward(tiny_model(MIXED))
    chex.assert_shape(selections.experts, (3, 29, 4, 2))
    chex.assert_shape(selections.entries, (3, 29, 2, 3))
    assert_equal(stats.selections, selections)
    assert (selections.experts[rollouts.segment_ids == 0] == -1).all()
    counts = (selections.experts[..., None] == np.arange(4)).sum((0, 1, 3))
    assert_equal(stats.counts, counts)
    assert_close(forward(tiny_model(MIXED), selections)[0], logits, 1e-6)


def test_a_replay_holds_the_choices_of_a_changed_model():
    selections, rollouts = recorded()
    live, replayed = forward(perturbed())[1], forward(perturbed(), selections)
    report = mj.measure_mismatch(*[rollouts.logprobs] * 2, selections, live.selections)
    assert report.flipped_experts.min() > 0.2
    assert report.flipped_entries.min() > 0
    assert_equal(replayed[1].selections, selections)
    assert np.abs(replayed[0] - forward(tiny_model(MIXED))[0]).max() > 0.01  # Live weights.


def test_the_router_and_the_indexer_still_learn():
    selections, rollouts = recorded()
    step = jax.jit(lambda model, replay: loss_and_grads(model, *rollouts[:2], replay=replay))
    (_, stats), grads = step(perturbed(), selections)
    assert_equal(stats.counts, forward(tiny_model(MIXED))[1].counts)
    block = grads["layers"]["period"][0]
    assert np.abs(block["ffn"]["router"]["kernel"][...]).max((1, 2)).min() > 0
    assert np.abs(block["attention"]["indexer"]["query"]["kernel"][...]).max((1, 2)).min() > 0
    for faulty in (with_value("experts", 4), with_value("entries", 5), with_value("entries", 1, 2)):
        assert np.isnan(step(perturbed(), faulty)[0][0])  # Under jit, nothing can be raised.


def with_value(field, value, count=1):
    ids = getattr(selections := recorded()[0], field).copy()
    ids[0, 18, 1, :count] = value
    return selections._replace(**{field: ids})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda s: s.experts[:, :-1], r"must be .*\(3, 29, 4, 2\), got \(3, 28, 4, 2\)"),
        (lambda s: s._replace(entries=s.entries[..., :2]), "entries must be"),
        (lambda s: s.experts.astype(np.float32), "must be integers"),
        (lambda _: with_value("experts", 4), r"must lie in \[-1, 4\), got 4"),
        (lambda _: with_value("experts", -2), "got -2"),
        (lambda _: with_value("experts", 1, 2), r"repeats one of the experts .*\(0, 18\)"),
        (lambda _: with_value("entries", 4), "cannot see"),
        (lambda s: np.roll(s.experts, 2, axis=1), "looks shifted"),
        (lambda s: (s.experts, None), "must be a Selections"),
    ],
)
def test_a_bad_replay_is_refused(make, cause):
    selections, rollouts = recorded()
    with pytest.raises(mj.InputError, match=cause):
        mj.token_logprobs(tiny_model(MIXED), *rollouts[:2], replay=make(selections))


def test_choices_that_the_model_does_not_make_are_refused():
    with pytest.raises(mj.InputError, match="has entries, and this model chooses none"):
        tiny_model()([[1]], replay=mj.Selections(entries=np.zeros((1, 1, 1, 3), int)))


@pytest.mark.parametrize("zigzag", [True, False])
def test_384_experts_under_context_parallelism(zigzag):
    """The replay is random, and so are its entries: both must land on their own tokens."""
    router = mj.RouterConfig(384, 2)
    config = dataclasses.replace(
        MIXED, num_layers=1, attention_prefix=(), dense_layers=(), router=router, d_expert=4
    )
    random, segment_ids = np.random.default_rng(0), np.repeat([[1, 2, 2], [1, 1, 0]], 9, axis=1)
    position = np.array([[*range(9), *range(18)], [*range(18), *[0] * 9]])
    experts = np.argsort(random.random((2, 27, 1, 384)))[..., :2].astype(np.uint16)
    entries = np.full((2, 27, 1, 3), -1)
    entries[..., 0, 0] = np.ceil(random.random((2, 27)) * ((position + 1) // 4)) - 1
    inputs = random_tokens(0, 2, 27), segment_ids
    options = {"replay": mj.Selections(experts, entries), "record": True}
    logits, stats = tiny_model(config)(*inputs, **options)
    assert_equal(stats.selections.experts[0], experts[0])
    assert_equal(stats.selections.entries, entries)
    assert stats.counts[0, 256:].sum() == (experts[segment_ids > 0] >= 256).sum() > 0

    axes = mj.Axes(expert="expert", context="context", tensor="tensor", zigzag=zigzag)
    with jax.set_mesh(mj.make_mesh(expert=2, context=2, tensor=2)):
        sharded = tiny_model(config, axes=axes)(*inputs, **options)
    assert_close(sharded, (logits, stats))


def test_a_capacity_drops_the_same_under_replay():
    router = mj.RouterConfig(4, 2, capacity=mj.Capacity(0.5))
    model, tokens = tiny_model(dataclasses.replace(GROUPED, router=router)), random_tokens(0, 2, 16)
    logits, stats = model(tokens, record=True)
    assert stats.router.dropped.all()
    assert (stats.selections.experts >= 0).all()
    assert_close(model(tokens, replay=stats.selections.experts)[0], logits)


def as_npy(array):
    np.save(file := io.BytesIO(), array.astype(np.uint8))
    return base64.b64encode(file.getvalue()).decode()


def served():
    """Without the last token, and with zeros for the dense layer."""
    selections, rollouts = recorded()
    rows = zip(selections.experts, rollouts.segment_ids.sum(1), strict=True)
    return [np.pad(experts[: length - 1], ((0, 0), (1, 0), (0, 0))) for experts, length in rows]


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: x.astype(np.int16),
        lambda x: x[:, 1:].tolist(),
        lambda x: base64.b64encode(x.astype("<i4").tobytes()).decode(),
        as_npy,
    ],
)
def test_what_servers_return(encode):
    selections, rollouts = recorded()
    replay = mj.served_selections([encode(x) for x in served()], MIXED, rollouts.segment_ids)
    expected = selections.experts.copy()
    expected[np.arange(3), rollouts.segment_ids.sum(1) - 1] = -1
    assert_equal(replay, mj.Selections(expected))


def test_served_records_fill_packed_rows():
    first, _, third = served()
    segment_ids = np.repeat([[0, 7, 2]], [2, len(first) + 1, len(third) + 1], axis=1)
    experts = mj.served_selections([first, third], MIXED, segment_ids).experts[0]
    assert_equal(experts[2 : 2 + len(first)], first[:, 1:])
    assert_equal(experts[-1 - len(third) : -1], third[:, 1:])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda records: records[:2], "3 documents, and routed_experts 2"),
        (lambda records: [x[1:] for x in records], r"routed_experts\[0\] must have shape"),
        (lambda records: [x + 1 for x in records], r"routed_experts\[0\] must lie in"),
        (lambda records: [*records[:2], "abcd"], r"routed_experts\[2\] is not a base64 array"),
        (lambda records: [0 * x for x in records], "repeats"),
        (lambda records: [base64.b64encode((x + 1).astype("<i4")) for x in records], "dense layer"),
    ],
)
def test_bad_served_records_are_refused(spoil, cause):
    with pytest.raises(mj.InputError, match=cause):
        mj.served_selections(spoil(served()), MIXED, recorded()[1].segment_ids)


def test_the_mismatch_report():
    sampled, trained = np.log([[0.5, 0.2, 0.1, 0.9]]), np.log([[0.5, 0.4, 0.025, 0.1]])
    first = np.array([[[[0, 1], [2, 3]], [[0, 1], [2, -1]], [[-1, -1], [0, 1]]]])
    second = np.array([[[[1, 0], [2, 0]], [[0, 1], [1, -1]], [[2, 3], [-1, -1]]]])
    selections = mj.Selections(first), second
    report = mj.measure_mismatch(sampled, trained, *selections, mask=[[1, 1, 1, 0]])
    assert (report.tokens, report.unequal, report.flipped_entries) == (3, 2, None)
    assert report.kl == pytest.approx((1 - np.log(2) - 0.75 + np.log(4)) / 3)
    assert report.largest_ratio == pytest.approx(4)
    assert report.flipped_experts.tolist() == [0, 2 / 3]
    assert str(report).endswith("flipped experts by layer: 0.00% 66.67%")
    with pytest.raises(mj.InputError, match="trained must have shape"):
        mj.measure_mismatch(sampled, trained[:, 1:])


def test_on_an_explicit_mesh_with_inputs_that_lie_differently():
    config, axes = dataclasses.replace(GROUPED, num_layers=1), mj.Axes(batch="a", context="b")
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
        model = mj.Decoder(config, axes=axes, rngs=nnx.Rngs(0))
        generation, rollouts = sample(model, [5, 2], 3, record=True)
        tokens = jax.device_put(rollouts.tokens, jax.P("a", "b"))
        segment_ids = jax.device_put(rollouts.segment_ids, jax.P("b"))
        logprobs = mj.token_logprobs(model, tokens, segment_ids, replay=generation.selections)
        assert_equal(model(tokens, segment_ids, record=True)[1].selections, generation.selections)
    assert_close(np.asarray(logprobs) * rollouts.is_sampled, rollouts.logprobs)
