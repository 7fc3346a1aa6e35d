import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import moe_jax as mj
from moe_jax.models.sampling import Sampler
from tests.helpers import GROUPED, V4, assert_close, random_tokens, tiny_model

PROMPTS = [random_tokens(length, length).tolist() for length in (1, 2, 7, 8, 21)]
SCANNED_V4 = dataclasses.replace(
    V4, num_layers=5, attention_prefix=("window",), attention_cycle=("sparse", "heavy")
)


def full_pass(model, output):
    """The log-probabilities from which each new token was drawn."""
    rows = [prompt + new for prompt, new in zip(PROMPTS, output.tokens.tolist(), strict=True)]
    logits, _ = model([row + [0] * (45 - len(row)) for row in rows])
    places = np.array([[len(p) - 1] for p in PROMPTS]) + np.arange(output.tokens.shape[1])
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(rows))[:, None], places]


@pytest.mark.parametrize("config", [GROUPED, SCANNED_V4], ids=["grouped", "v4"])
def test_greedy_decoding_equals_the_full_pass(config):
    model = tiny_model(config)
    output = mj.generate(model, PROMPTS, max_new_tokens=20, prefill_chunk=6)
    logprobs = full_pass(model, output)
    assert_array_equal(output.tokens, logprobs.argmax(-1))
    assert_close(output.logprobs, logprobs.max(-1))
    assert_array_equal(output.lengths, 20)


def test_sampled_logprobs_are_at_temperature_one_and_follow_the_key():
    def sample(seed):
        options = {"temperature": 2.0, "top_k": 9, "top_p": 0.9, "key": jax.random.key(seed)}
        return mj.generate(tiny_model(), PROMPTS, max_new_tokens=20, **options)

    output = sample(0)
    drawn = np.take_along_axis(full_pass(tiny_model(), output), output.tokens[..., None], -1)
    assert_close(output.logprobs, drawn[..., 0])
    assert_array_equal(output.tokens, sample(0).tokens)
    assert np.any(output.tokens != sample(1).tokens)


def test_a_stop_token_ends_only_its_own_row():
    free = np.asarray(mj.generate(tiny_model(), PROMPTS, max_new_tokens=20, prefill_chunk=6).tokens)
    stop = free[2, 3]
    output = mj.generate(tiny_model(), PROMPTS, max_new_tokens=20, stop_tokens=[stop])
    lengths = np.array([[*row, stop].index(stop) + 1 for row in free.tolist()]).clip(max=20)
    assert lengths.min() < lengths.max()
    assert_array_equal(output.lengths, lengths)
    assert_array_equal(output.tokens, free * (np.arange(20) < lengths[:, None]))
    assert_array_equal(output.logprobs != 0, np.arange(20) < lengths[:, None])


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(1.0), [1, 4, 2, 3]),
        (Sampler(0.5), [1, 16, 4, 9]),
        (Sampler(1.0, top_k=3), [0, 4, 2, 3]),
        (Sampler(1.0, top_p=0.5), [0, 4, 0, 3]),
        (Sampler(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (Sampler(1.0, top_k=99, top_p=1e-6), [0, 1, 0, 0]),
        (Sampler(1.0, top_p=1e-60), [0, 1, 0, 0]),
        (Sampler(1e-45), [0, 1, 0, 0]),
        (Sampler(1e-45, top_p=0.9), [0, 1, 0, 0]),
        (Sampler(2e-30, top_k=3), [0, 1, 0, 0]),
        (Sampler(1e300, top_k=2), [0, 1, 0, 1]),
        (Sampler(1.0, vocab_size=3), [1, 4, 2, 0]),
        (Sampler(1.0, top_k=2, vocab_size=3), [0, 4, 2, 0]),
        (Sampler(vocab_size=1), [1, 0, 0, 0]),
    ],
)
def test_sampler_distributions(sampler, weights):
    keys = jax.random.split(jax.random.key(0), 20_000)
    tokens = jax.vmap(sampler, (None, 0))(np.log(np.float32([1, 4, 2, 3])), keys)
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
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(mj.InputError, match=message):
        mj.generate(tiny_model(), **{"prompts": PROMPTS, **options})


def test_spare_rows_of_the_head_are_not_drawn():
    options = {"temperature": 1.0, "vocab_size": 30, "key": jax.random.key(0)}
    output = mj.generate(tiny_model(), PROMPTS, max_new_tokens=20, **options)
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
        mj.generate(model, PROMPTS, max_new_tokens=20, prefill_chunk=6)
