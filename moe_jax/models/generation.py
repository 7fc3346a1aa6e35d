"""Generation: chunked prefill, then one compiled decoding loop."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_ids, require_integers
from moe_jax.kernels.common import round_up
from moe_jax.models.block import Tokens
from moe_jax.models.decoder import Decoder
from moe_jax.models.sampling import Sampler
from moe_jax.routing.noise import row_keys
from moe_jax.sharding import Layout, Results, Shard, replicated, run_sharded
from moe_jax.varying import vary


class Generation(NamedTuple):
    """The new tokens only. Past a row's length, tokens and log-probabilities are 0."""

    tokens: Int[Array, "batch new"]
    logprobs: Float[Array, "batch new"]
    """Under the model at temperature 1, whatever the sampler was."""
    lengths: Int[Array, " batch"]
    """With the stop token, if one came."""


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | None = None,
    key: Array | None = None,
    prefill_chunk: int = 512,
) -> Generation:
    """Continues prompts of any lengths, with the routers in evaluation mode.

    Args:
        temperature: 0 is greedy; any other needs a `key`, or one key per prompt.
        prefill_chunk: prompt tokens read at a time, which bounds the memory.
    """
    sampler = Sampler(temperature, top_k, top_p)
    sizes = SimpleNamespace(max_new_tokens=max_new_tokens, prefill_chunk=prefill_chunk)
    require_integers(sizes, "max_new_tokens", at_least=0)
    require_integers(sizes, "prefill_chunk")
    require(temperature == 0 or key is not None, "sampling at a temperature above 0 needs key=")
    stops = np.asarray([] if stop_tokens is None else list(stop_tokens))
    if stops.size:
        require_ids("stop_tokens", stops, model.config.vocab_size)

    chunks, lengths = _chunk_prompts(prompts, prefill_chunk, model.config.vocab_size)
    keys = row_keys(jax.random.key(0) if key is None else key, len(prompts))
    if max_new_tokens == 0:
        nothing = jnp.zeros((len(prompts), 0), jnp.int32)
        return Generation(nothing, nothing.astype(jnp.float32), nothing.sum(1))
    results = run_sharded(
        _generate,
        model,
        Layout.of(model.axes).by_rows(),
        lengths[:, None],
        None,
        by_row={"chunks": chunks, "lengths": lengths, "keys": keys},
        shared={"stops": stops.astype(np.int32)},
        static={"max_new_tokens": max_new_tokens, "sampler": sampler},
    )
    return replicated(results.by_row)


def _chunk_prompts(
    prompts: Sequence[Sequence[int]], largest_chunk: int, vocab_size: int
) -> tuple[Int[np.ndarray, "batch chunks chunk"], Int[np.ndarray, " batch"]]:
    require(len(prompts), "prompts is empty")
    rows = [np.asarray(prompt) for prompt in prompts]
    for i, row in enumerate(rows):
        require(row.ndim == 1 and row.size, f"prompts[{i}] must be a non-empty list of token ids")
        require_ids(f"prompts[{i}]", row, vocab_size)
    longest = max(map(len, rows))
    # A power of two, so that prompts of similar lengths share a compiled program.
    chunk = min(max(1 << (longest - 1).bit_length(), 16), largest_chunk)
    padded = np.stack([np.pad(row, (0, round_up(longest, chunk) - len(row))) for row in rows])
    chunks = padded.reshape(len(rows), -1, chunk)
    return chunks.astype(np.int32), np.array([len(row) for row in rows], np.int32)


class _State(NamedTuple):
    step: Array
    active: Array
    cache: Any
    output: Generation


def _generate(
    model: Decoder,
    shard: Shard,
    chunks: Array,
    lengths: Array,
    stops: Array,
    keys: Array,
    max_new_tokens: int,
    sampler: Sampler,
) -> Results:
    axes, head = shard.layout.axes, model.head_on(shard.layout)

    def emit(state: _State, hidden: Array) -> _State:
        logits = head.logits(hidden)
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, state.step)
        token = jax.vmap(sampler)(logits, step_keys).astype(jnp.int32)
        logprob = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], axis=1)[:, 0]
        output = Generation(
            state.output.tokens.at[:, state.step].set(jnp.where(state.active, token, 0)),
            state.output.logprobs.at[:, state.step].set(jnp.where(state.active, logprob, 0)),
            state.output.lengths + state.active,
        )
        return _State(state.step + 1, state.active & ~jnp.isin(token, stops), state.cache, output)

    def decode_step(state: _State) -> _State:
        last = state.output.tokens[:, state.step - 1, None]
        hidden, cache = model.advance(
            Tokens(last, shard.with_segments(state.active[:, None]), None), state.cache
        )
        return emit(state._replace(cache=cache), hidden[:, 0])

    def goes_on(state: _State) -> Array:
        return (state.step < max_new_tokens) & (lax.psum(state.active.sum(), axes) > 0)

    hidden, cache = _prefill(model, shard, chunks.swapaxes(0, 1), lengths, max_new_tokens)
    blank = jnp.zeros((len(lengths), max_new_tokens), jnp.int32)
    output = Generation(blank, blank.astype(jnp.float32), jnp.zeros_like(lengths))
    state = emit(_State(jnp.int32(0), lengths > 0, cache, output), hidden)
    return Results(by_row=lax.while_loop(goes_on, decode_step, state).output)


def _prefill(
    model: Decoder, shard: Shard, chunks: Array, lengths: Array, room: int
) -> tuple[Array, Any]:
    """The head's input at each prompt's last token, and the cache."""
    count, batch, size = chunks.shape

    def read_chunk(carry: Any, chunk: tuple[Array, Array]) -> tuple[Any, None]:
        (last, cache), (ids, start) = carry, chunk
        remaining = lengths - start
        real = jnp.arange(size) < remaining[:, None]
        hidden, cache = model.advance(Tokens(ids, shard.with_segments(real), None), cache)
        latest = hidden[jnp.arange(batch), jnp.clip(remaining, 1, size) - 1]
        return (jnp.where(real[:, :1], latest, last), cache), None

    nothing = jnp.zeros((batch, model.config.d_model), model.dtype)
    cache = model.layers.init_cache(batch, count * size + room, model.dtype)
    start = vary((nothing, cache), shard.layout.axes)
    return lax.scan(read_chunk, start, (chunks, jnp.arange(count) * size))[0]
