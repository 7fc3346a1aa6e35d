"""The chunked recurrence and its convolution, against NumPy and the token-by-token reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.errors import InputError
from moe_jax.kernels.recurrence import (
    chunked,
    continue_convolution,
    linear_recurrence,
    recurrence_in_pieces,
    short_convolution,
)
from moe_jax.sharding.context_parallel import SequenceShards
from tests.helpers import assert_close, normal, temporaries, value_and_grads

KINDS = {"gated_deltanet": (False, True), "kda": (True, True), "mamba2": (False, False)}
KINDS["gla"] = True, False
every_kind = pytest.mark.parametrize("kind", KINDS)


def operands(kind, length, batch=2, seed=0):
    """Decays run from none to total, within a head."""
    by_channel, delta_rule = KINDS[kind]
    heads = batch, length, 4
    queries, keys = (normal(seed + i, batch, length, 2, 5) for i in range(2))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    log_decay = -np.exp(3 * normal(seed + 2, *heads, *[5] * by_channel) - 4)
    beta = 1 / (1 + np.exp(-2 * normal(seed + 3, *heads))) if delta_rule else None
    return queries, keys, normal(seed + 4, *heads, 3), log_decay, beta


def masks(length, batch=2, seed=0):
    real, reset = np.random.default_rng(seed).random((2, batch, length))
    return {"real": real > 0.2, "reset": reset < 0.03}


def by_definition(queries, keys, values, log_decay, beta, state=None, real=None, reset=None):
    """In float64, with each step as a matrix."""
    outputs = np.zeros(values.shape)
    shape = (len(values), values.shape[2], keys.shape[3], values.shape[3])
    state = np.zeros(shape) if state is None else state.astype(np.float64)
    for row, t, head in np.ndindex(values.shape[:3]):
        if real is None or real[row, t]:
            query, key = (x[row, t, head // 2].astype(np.float64) for x in (queries, keys))
            step = np.diag(np.exp(log_decay[row, t, head] + np.zeros(len(key))))
            write = np.outer(key, values[row, t, head])
            if beta is not None:
                step -= beta[row, t, head] * np.outer(key, key) @ step
                write *= beta[row, t, head]
            keeps = reset is None or not reset[row, t]
            state[row, head] = keeps * step @ state[row, head] + write
            outputs[row, t, head] = query @ state[row, head]
    return outputs, state


@every_kind
def test_values_and_gradients_with_resets_and_nan_on_padding(kind, monkeypatch):
    monkeypatch.setattr(chunked, "chunk_budget", lambda: 50_000)  # Two chunks to a block.
    options, state = masks(101), normal(9, 2, 4, 5, 3)
    tokens = operands(kind, 101)
    for x in jax.tree.leaves(tokens):
        x[~options["real"]] = np.nan

    def run(implementation, tokens, state):
        results = linear_recurrence(*tokens, state=state, **options, implementation=implementation)
        return jnp.concatenate([x.ravel() for x in results])

    fast, slow = (value_and_grads(partial(run, x), tokens, state) for x in (None, "reference"))
    expected = np.concatenate([x.ravel() for x in by_definition(*tokens, state, **options)])
    assert_close((fast[0], slow[0]), (expected, expected), 3e-6)
    assert_close(fast[1], slow[1], 3e-6)


@pytest.mark.parametrize("kind", ["gated_deltanet", "kda"])
def test_repeated_keys_and_extreme_decays_lose_no_precision(kind):
    run = jax.jit(linear_recurrence)
    for seed, strong in enumerate([0, -30, -1e6, -np.inf]):
        queries, keys, values, log_decay, beta = operands(kind, 64, seed=seed)
        keys[:], beta[:] = keys[:, :1], 1
        log_decay = np.where(log_decay < -1, np.float32(strong), np.float32(-1e-3))
        tokens = queries, keys, values, log_decay, beta
        assert_close(run(*tokens), by_definition(*tokens), 3e-6)


def test_a_state_continues_a_sequence_in_bfloat16():
    *vectors, log_decay, beta = operands("gated_deltanet", 12)
    tokens = *(x.astype(jnp.bfloat16) for x in vectors), log_decay, beta
    run, state, outputs = jax.jit(linear_recurrence), None, []
    for part in (np.s_[:, :10], np.s_[:, 10:11], np.s_[:, 11:]):
        output, state = run(*(x[part] for x in tokens), state=state)
        outputs.append(output)
    expected = by_definition(*(x.astype(np.float32) for x in tokens))
    assert (output.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(np.concatenate(outputs, axis=1), expected[0], 2**-8)
    assert_close(state, expected[1], 3e-6)


@pytest.mark.parametrize(
    ("kind", "zigzag"), [("gated_deltanet", True), ("mamba2", True), ("gla", False)]
)
def test_pieces_pass_only_states(kind, zigzag):
    mesh = jax.make_mesh((3,), ("context",), (jax.sharding.AxisType.Auto,))
    pieces, spec = (
        SequenceShards((("context", 3),), ("context",), (), zigzag),
        jax.P(None, "context"),
    )
    tokens, options = operands(kind, 24), masks(24, seed=1)

    @partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    def in_pieces(*arguments):
        tokens, options = jax.tree.map(pieces.from_blocks, arguments)
        return pieces.to_blocks(recurrence_in_pieces(pieces, *tokens, **options))

    def whole(tokens):
        return linear_recurrence(*tokens, **options, implementation="reference")[0]

    actual = value_and_grads(lambda tokens: in_pieces(tokens, options), tokens)
    assert_close(actual, value_and_grads(whole, tokens), 3e-6)

    def gathers(length):
        text = jax.jit(in_pieces).lower(operands(kind, length), masks(length)).as_text()
        return [line.rpartition("->")[2] for line in text.splitlines() if "all_gather" in line]

    assert gathers(24) == gathers(48) != []


def test_the_fused_tpu_kernel_agrees_interpreted_and_lowers(monkeypatch):
    pytest.importorskip("tokamax")
    *vectors, log_decay, beta = operands("gated_deltanet", 70, batch=1)
    tokens = *(x.astype(jnp.bfloat16) for x in vectors), log_decay, beta
    arguments, options = (tokens, normal(9, 1, 4, 5, 3)), masks(70, batch=1)

    def run(implementation, tokens, state):
        results = linear_recurrence(*tokens, state=state, **options, implementation=implementation)
        return jnp.concatenate([x.ravel() for x in results])

    device = jax.sharding.AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((1,), ("data",), auto, abstract_device=device)

    @jax.jit
    def interpreted(arguments):
        with jax.sharding.use_abstract_mesh(mesh):
            return value_and_grads(partial(run, "tpu"), *arguments)

    expected = value_and_grads(partial(run, "reference"), *arguments)
    assert_close(interpreted(arguments), expected, 2e-2)
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # On a CPU it interprets.
    with jax.sharding.use_abstract_mesh(mesh):
        rows = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
        sharded = jax.shard_map(partial(run, "tpu"), **rows)
        step = jax.jit(jax.grad(lambda *x: sharded(*x).sum())).trace(*arguments)
        assert step.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") >= 2


def test_memory_is_linear_in_the_length():
    def loss(*tokens):
        return (linear_recurrence(*tokens)[0] ** 2).sum()

    def memory(length):
        heads = jax.ShapeDtypeStruct((1, length, 16, 128), np.float32)
        scalars = jax.ShapeDtypeStruct(heads.shape[:3], np.float32)
        return temporaries(jax.grad(loss, range(4)), heads, heads, heads, scalars)

    assert memory(10_240) <= 11 * memory(1024)


@pytest.mark.parametrize("width", [1, 4])
def test_the_convolution_keeps_to_a_document_and_decoding_skips_padding(width):
    x, taps = normal(0, 1, 12, 3), normal(1, width, 3)

    def alone(x):
        by_channel = [np.convolve(x[:, c], taps[::-1, c])[: len(x)] for c in range(3)]
        return np.stack(by_channel, axis=1)

    position = np.array([[0, 1, 0, 0, 1, 2, 3, 4, 5, 0, 1, 2]])
    expected = np.concatenate([alone(part) for part in np.split(x[0], [2, 3, 9])])
    convolve = jax.jit(short_convolution)
    assert_close(convolve(x, taps, position)[0], expected)
    assert_close(convolve(x, taps, position[:, 7:])[0], expected[7:])

    real = np.array([[0, 1, 0, 1, 0, 0, 0, 0, 1, 1, 0, 1]], bool)
    x[~real] = np.nan
    history, outputs = np.zeros((1, width - 1, 3), np.float32), []
    for part in (np.s_[:, :4], np.s_[:, 4:8], np.s_[:, 8:]):
        y, history = jax.jit(continue_convolution)(x[part], taps, history, real[part])
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1)[real], alone(x[real]))


@pytest.mark.parametrize(("width", "halo"), [(1, 0), (4, 0), (4, 3), (2, 5)])
def test_the_convolutions_gradients_are_those_of_its_definition(width, halo):
    x, taps = normal(0, 2, halo + 9, 3), normal(1, width, 3)
    position = np.random.default_rng(width).integers(0, 5, (2, 9))
    back = np.arange(9)[:, None] + halo - np.arange(halo + 9)
    reads = (back == np.arange(width)[::-1, None, None]) & (back <= position[:, None, :, None])

    def defined(x, taps):
        return jnp.einsum("bwts,bsc,wc->btc", reads.astype(np.float32), x, taps)

    actual = value_and_grads(lambda x, taps: short_convolution(x, taps, position), x, taps)
    assert_close(actual, value_and_grads(defined, x, taps))


def test_misshapen_operands_are_named():
    queries, keys, values, log_decay, beta = operands("kda", 4)
    with pytest.raises(InputError, match="heads must divide"):
        linear_recurrence(queries, keys, values[:, :, :3], log_decay, beta)
    with pytest.raises(InputError, match="log_decay must have shape"):
        linear_recurrence(queries, keys, values, log_decay[..., :3], beta)
    with pytest.raises(InputError, match="state must have shape"):
        linear_recurrence(queries, keys, values, log_decay, state=np.zeros((2, 4, 3, 5)))
