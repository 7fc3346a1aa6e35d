import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import moe_jax as mj
from moe_jax.models.sampling import BLOCK, make_sampler
from tests.helpers import GROUPED, V4, assert_close, normal, random_tokens, tiny_model

PROMPTS = [random_tokens(length, length).tolist() for length in (1, 2, 7, 8, 21)]
SIZES = {"max_new_tokens": 20, "prefill_chunk": 6, "batch_size": 3}
"""Prompts take several chunks, and some wait for a row."""
SCANNED_V4 = dataclasses.replace(
    V4, num_layers=5, attention_prefix=("window",), attention_cycle=("sparse", "heavy")
)
ONE_LAYER = dataclasses.replace(GROUPED, num_layers=1)


@jax.jit
def draw(sampler, logits, keys):
    return sampler(jnp.tile(logits, (len(keys), 1)), keys, jnp.zeros(len(keys), jnp.int32))


def full_pass(model, output):
    """The log-probabilities from which each new token was drawn."""
    rows = [prompt + new for prompt, new in zip(PROMPTS, output.tokens.tolist(), strict=True)]
    logits, _ = model([row + [0] * (45 - len(row)) for row in rows])
    places = np.array([[len(p) - 1] for p in PROMPTS]) + np.arange(output.tokens.shape[1])
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(rows))[:, None], places]


@pytest.mark.parametrize("config", [GROUPED, SCANNED_V4], ids=["grouped", "v4"])
def test_greedy_decoding_equals_the_full_pass(config):
    model = tiny_model(config)
    output = mj.generate(model, PROMPTS, **SIZES)
    logprobs = full_pass(model, output)
    assert_array_equal(output.tokens, logprobs.argmax(-1))
    assert_close(output.logprobs, logprobs.max(-1))
    assert_array_equal(output.lengths, 20)


def test_sampled_logprobs_are_at_temperature_one_and_follow_the_key():
    def sample(seed):
        options = {"temperature": 2.0, "top_k": 9, "top_p": 0.9, "key": jax.random.key(seed)}
        return mj.generate(tiny_model(), PROMPTS, **SIZES, **options)

    output = sample(0)
    drawn = np.take_along_axis(full_pass(tiny_model(), output), output.tokens[..., None], -1)
    assert_close(output.logprobs, drawn[..., 0])
    assert_array_equal(output.tokens, sample(0).tokens)
    assert np.any(output.tokens != sample(1).tokens)


def test_a_stop_token_ends_only_its_own_row():
    free = np.asarray(mj.generate(tiny_model(), PROMPTS, **SIZES).tokens)
    stop = free[2, 3]
    output = mj.generate(tiny_model(), PROMPTS, stop_tokens=[stop], **SIZES)
    lengths = np.array([[*row, stop].index(stop) + 1 for row in free.tolist()]).clip(max=20)
    assert lengths.min() < lengths.max()
    assert_array_equal(output.lengths, lengths)
    assert_array_equal(output.tokens, free * (np.arange(20) < lengths[:, None]))
    assert_array_equal(output.logprobs != 0, np.arange(20) < lengths[:, None])


def test_a_row_depends_only_on_its_prompt_and_key():
    prompts, limits = [PROMPTS[i] for i in (4, 0, 4, 2, 4, 3, 0)], [20, 3, 20, 0, 9, 20, 11]
    keys = jax.random.split(jax.random.key(0), len(prompts))
    options = SIZES | {"temperature": 1.0, "stop_tokens": range(4)}
    output = mj.generate(tiny_model(), prompts, key=keys, **options | {"max_new_tokens": limits})
    assert output.tokens[0].tolist() != output.tokens[2].tolist()
    for i, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        # Beside other prompts, which keep the compiled shapes.
        own = mj.generate(tiny_model(), [prompt, *PROMPTS[1:]], key=keys[np.full(5, i)], **options)
        assert output.lengths[i] == min(own.lengths[0], limit)
        assert_array_equal(output.tokens[i], own.tokens[0] * (np.arange(20) < limit))


def test_a_stream_grows_by_a_token_into_what_generate_returns():
    expected = mj.generate(tiny_model(), PROMPTS, **SIZES)
    outputs = list(mj.stream(tiny_model(), PROMPTS, **SIZES))
    assert_array_equal(np.diff([x.lengths for x in outputs], axis=0, prepend=0).max(1), 1)
    for output in outputs:
        so_far = np.arange(20) < output.lengths[:, None]
        assert_array_equal(output.tokens, expected.tokens * so_far)
    chex.assert_trees_all_equal(outputs[-1], expected)


def test_under_jit():
    def sample(model, key):
        options = {"temperature": 1.0, "record": True, "max_new_tokens": [3, 9, 9, 1, 5]}
        return mj.generate(model, PROMPTS, key=key, stop_tokens=range(9), **options)

    arguments = tiny_model(ONE_LAYER), jax.random.key(0)
    assert_close(jax.jit(sample)(*arguments), sample(*arguments))
    batched = jax.eval_shape(lambda: mj.generate(tiny_model(ONE_LAYER), PROMPTS, **SIZES))
    assert batched.tokens.shape == (5, 20)


def test_other_lengths_and_settings_compile_nothing(caplog):
    def compiled(count, length, new, **options):
        prompts, key = random_tokens(length, count, length), jax.random.key(new)
        caplog.clear()
        with jax.log_compiles():
            output = mj.generate(model, prompts, max_new_tokens=new, key=key, **options)
            *_, streamed = mj.stream(model, prompts[:, 1:], max_new_tokens=new, key=key, **options)
        assert output.tokens.shape == streamed.tokens.shape == (count, new)
        return sum("Compiling" in record.message for record in caplog.records)

    model = tiny_model(ONE_LAYER)
    assert compiled(4, 64, 64, temperature=1.0, stop_tokens=[1]) > 0
    assert not compiled(4, 65, 65, temperature=0.5, stop_tokens=range(20))
    assert not compiled(3, 128, 128, temperature=2.0, top_p=0.5)
    assert not compiled(4, 33, 32, temperature=1.0, vocab_size=50, stop_tokens=[1, 2])


def test_draws_from_many_blocks_of_tokens():
    logits = 2 * normal(0, 700)
    chances, order = np.exp(logits / 0.8), np.argsort(-logits)
    chances[order[np.cumsum(chances[order]) - chances[order] >= 0.7 * chances.sum()]] = 0
    tokens = draw(make_sampler(0.8, top_p=0.7), logits, jax.random.split(jax.random.key(0), 5000))
    frequencies = np.bincount(tokens, minlength=700) / len(tokens)
    assert len(set(np.flatnonzero(chances) // BLOCK)) == 3
    assert_array_equal(frequencies > 0, chances > 0)
    assert_allclose(frequencies, chances / chances.sum(), atol=0.015)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (make_sampler(1.0), [1, 4, 2, 3]),
        (make_sampler(0.5), [1, 16, 4, 9]),
        (make_sampler(1.0, top_k=3), [0, 4, 2, 3]),
        (make_sampler(1.0, top_p=0.5), [0, 4, 0, 3]),
        (make_sampler(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (make_sampler(1.0, top_k=99, top_p=1e-6), [0, 1, 0, 0]),
        (make_sampler(1.0, top_p=1e-60), [0, 1, 0, 0]),
        (make_sampler(1e-45), [0, 1, 0, 0]),
        (make_sampler(1e-45, top_p=0.9), [0, 1, 0, 0]),
        (make_sampler(2e-30, top_k=3), [0, 1, 0, 0]),
        (make_sampler(1e300, top_k=2), [0, 1, 0, 1]),
        (make_sampler(1.0, vocab_size=3), [1, 4, 2, 0]),
        (make_sampler(1.0, top_k=2, vocab_size=3), [0, 4, 2, 0]),
        (make_sampler(vocab_size=1), [1, 0, 0, 0]),
    ],
)
def test_sampler_distributions(sampler, weights):
    keys = jax.random.split(jax.random.key(0), 20_000)
    tokens = draw(sampler, np.log(np.float32([1, 4, 2, 3])), keys)
    frequencies = np.bincount(tokens, minlength=4) / len(keys)
    assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.015)
    assert_array_equal(frequencies > 0, np.array(weights) > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": [[1], []]}, r"prompts\[1\] must be a non-empty list"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be a non-empty list"),
        ({"prompts": [[61]]}, r"prompts\[0\] must lie in"),
        ({"temperature": 1.0}, "needs key="),
        ({"temperature": -1.0}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be at most 1"),
        ({"vocab_size": 0}, "vocab_size must be"),
        ({"stop_tokens": [99]}, "stop_tokens must lie in"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_new_tokens": 1.5}, "max_new_tokens must be an integer"),
        ({"max_new_tokens": [1, 2, 3, 4, -1]}, "max_new_tokens must be an integer"),
        ({"max_new_tokens": [1, 2]}, "or 5: one per prompt"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(mj.InputError, match=message):
        mj.generate(tiny_model(), **{"prompts": PROMPTS, **options})


def test_spare_rows_of_the_head_are_not_drawn():
    options = {"temperature": 1.0, "vocab_size": 30, "key": jax.random.key(0)}
    output = mj.generate(tiny_model(), PROMPTS, **SIZES, **options)
    assert 25 < output.tokens.max() < 30
    drawn = np.take_along_axis(full_pass(tiny_model(), output), output.tokens[..., None], -1)
    assert_close(output.logprobs, drawn[..., 0])


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "tensor layers.1.ffn_norm.gain holds NaN"), (3e38, "overflows in float32")],
)
def test_nothing_is_drawn_from_logits_that_are_not_finite(value, message):
    model = nnx.clone(tiny_model())
    gain = model.layers.period[0].ffn_norm.gain
    gain[...] = gain[...].at[1].set(value)
    with pytest.raises(mj.InputError, match=message):
        mj.generate(model, PROMPTS, **SIZES)
