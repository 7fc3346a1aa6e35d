from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import InputError
from moe_jax.documents import find_documents
from moe_jax.kernels.attention import Causal, dense_attention
from moe_jax.kernels.chunks import Span
from tests.helpers import assert_close, normal, temporaries, value_and_grads
from tests.kernels.back_ends import TOKAMAX, assert_agrees, dtype_for, rounded, running


def causal(segment_ids):
    documents = find_documents(segment_ids, segment_ids.shape)
    return Span(documents.start, documents.start + documents.position + documents.real)


def inputs(length):
    return normal(0, 2, length, 4, 8), normal(1, 2, length, 2, 8), normal(2, 2, length, 2, 8)


@pytest.mark.parametrize("length", [1, 50, 301])
def test_causal_attention_equals_jax(length):
    ours = partial(dense_attention, span=causal(np.ones((2, length), int)), scale=0.3)
    theirs = partial(jax.nn.dot_product_attention, is_causal=True, scale=0.3)
    actual, expected = (value_and_grads(f, *inputs(length)) for f in (ours, theirs))
    if length == 1:  # One key leaves the logits without a gradient.
        actual, expected = (actual[0], actual[1][2]), (expected[0], expected[1][2])
    assert_close(actual, expected)


def test_packing_and_padding_equal_the_reference():
    segment_ids = np.array([np.repeat([0, 1, 2, 1, 0], [130, 3, 140, 20, 8]), np.zeros(301, int)])
    attend = partial(dense_attention, span=causal(segment_ids), scale=0.3)
    actual = value_and_grads(attend, *inputs(301))
    assert_close(actual, value_and_grads(partial(attend, implementation="reference"), *inputs(301)))
    assert not actual[0][segment_ids == 0].any()


@pytest.mark.parametrize("length", [64, 200])
def test_bfloat16_with_transposed_operands_and_constant_spans(length):
    # With one block XLA removes the loops, and then sees the transpositions beside the matmuls.
    def attend(implementation, dtype, *qkv):
        qkv = (x.astype(dtype).transpose(0, 3, 1, 2) for x in qkv)
        span = Span(0, np.arange(length) + 1)
        return dense_attention(*qkv, span, implementation=implementation).astype(jnp.float32)

    qkv = [normal(i, 2, 2, 16, length).astype(jnp.bfloat16).astype(jnp.float32) for i in range(3)]
    actual = value_and_grads(partial(attend, None, jnp.bfloat16), *qkv)
    expected = value_and_grads(partial(attend, "reference", jnp.float32), *qkv)
    chex.assert_trees_all_close(actual, expected, atol=0.05)


def test_a_window_that_sizes_the_blocks_changes_no_result():
    stop = np.arange(700) + 1
    attend = partial(dense_attention, span=Span(stop - 150, stop), causal=Causal(150, None))
    expected = value_and_grads(partial(attend, implementation="reference"), *inputs(700))
    assert_close(value_and_grads(attend, *inputs(700)), expected)


def test_memory_is_linear_in_the_length():
    def measure(length):
        def loss(q, k, v):
            return dense_attention(q, k, v, causal(jnp.ones((2, length), int)), scale=1.0).sum()

        return temporaries(jax.grad(loss, (0, 1, 2)), *inputs(length))

    assert measure(16384) <= 4.2 * measure(4096)


@pytest.mark.parametrize("pattern", ["causal", "window", "packed", "masked"])
@pytest.mark.parametrize("back_end", ["cudnn", "splash", TOKAMAX])
def test_the_libraries_kernels(back_end, pattern, monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.attention.causal.MASKED_CHUNK", 128)
    # The interpreters cannot run under remat.
    monkeypatch.setattr(jax, "checkpoint", lambda function: function)
    segment_ids = np.ones((2, 140), int)
    if pattern in ("packed", "masked"):
        segment_ids[0] = np.repeat([0, 1, 2, 0], [3, 100, 30, 7])
    span, window = causal(segment_ids), 9 if pattern == "window" else None
    hint = {"masked": None, "packed": Causal(None, span.first)}.get(pattern, Causal(window, None))
    span = Span(jnp.maximum(span.first, span.stop - (window or 140)), span.stop)

    def attend(implementation, queries, keys, values, sink=None):
        qkv = (x.astype(dtype_for(implementation)) for x in (queries, keys, values[..., :6]))
        options = {"sink": sink, "causal": hint, "implementation": implementation}
        return dense_attention(*qkv, span, scale=0.3, **options)

    operands = rounded(back_end, [*inputs(140), *[normal(3, 4)] * (back_end != "cudnn")])
    with running(back_end):
        actual = jax.block_until_ready(value_and_grads(partial(attend, back_end), *operands))
    expected = value_and_grads(partial(attend, "reference"), *operands)
    assert_agrees(actual, expected, back_end)


def test_a_float32_sink_beside_bfloat16_gets_its_gradient_from_splash():
    def loss(sink):
        qkv, span = (jnp.asarray(x, jnp.bfloat16) for x in inputs(128)), Span(0, np.arange(1, 129))
        options = {"sink": sink, "causal": Causal(None, None), "implementation": "splash"}
        return dense_attention(*qkv, span, **options).astype(jnp.float32).sum()

    chex.assert_type(jax.eval_shape(jax.grad(loss), normal(3, 4)), jnp.float32)


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match=r"span\.stop must be integers of shape \(2, 5\)"):
        dense_attention(*inputs(5), Span(0, np.arange(4)))
    with pytest.raises(InputError, match="scale must be a Python number"):
        jax.jit(lambda scale: dense_attention(*inputs(5), Span(0, 5), scale=scale))(1.0)
