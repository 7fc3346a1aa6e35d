"""`generate` and `stream`: their arguments, and the way to the scheduler."""

import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from moe_jax._compat import is_tracing, standard_promotion
from moe_jax.errors import require, require_ids, require_integers
from moe_jax.kernels.grouped_matmul.mlp import is_elementwise
from moe_jax.layers.mlp import MLP
from moe_jax.layers.moe import Experts
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation.programs import Programs, Progress
from moe_jax.models.generation.results import Answers, Generation
from moe_jax.models.generation.scheduler import Requests, Scheduler
from moe_jax.models.generation.shapes import SHORTEST, choose_shapes
from moe_jax.models.sampling import Sampler, make_sampler, next_power_of_two
from moe_jax.routing import row_keys
from moe_jax.sharding import Layout, replicated
from moe_jax.sharding.decoding import for_generation
from moe_jax.sharding.params import narrowed_dtypes


@standard_promotion()
def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int | Sequence[int] = 32,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | None = None,
    vocab_size: int | None = None,
    key: Array | None = None,
    record: bool = False,
    batch_size: int | None = None,
    prefill_chunk: int = 512,
) -> Generation:
    """Continues lists of token ids by [batch, max_new_tokens] tokens, with a KV cache.

    The prompts may have any lengths, and equal ones are read once. A row that has finished makes
    room for a prompt that waits (continuous batching). Routers run in evaluation mode.

    Args:
        max_new_tokens: one limit, or one per prompt.
        temperature: 0 is greedy; any other needs a `key`, or one key per prompt.
        vocab_size: the tokenizer's. A head may have spare rows past it, which are then not drawn.
        record: keep the routers' and indexers' choices, for a `replay`.
        batch_size: the most sequences that are decoded at a time. None chooses for the devices.
        prefill_chunk: the most tokens of a prompt that are read at a time.
    """
    sampler = make_sampler(temperature, top_k, top_p, vocab_size)
    _check_sizes(batch_size, prefill_chunk)
    programs, requests = _prepare(model, prompts, max_new_tokens, sampler, stop_tokens, key, record)
    if requests.limits.any() and is_tracing():
        return _in_fixed_batches(programs, requests, batch_size, prefill_chunk)
    answers = Answers(model, requests.prompts, requests.limits.max(), record)
    if requests.limits.any():
        for _ in _scheduler(programs, requests, answers, batch_size, prefill_chunk).run():
            pass
    return answers.result()


def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int | Sequence[int] = 32,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | None = None,
    vocab_size: int | None = None,
    key: Array | None = None,
    batch_size: int | None = None,
    prefill_chunk: int = 512,
) -> Iterator[Generation]:
    """`generate`'s [batch, max_new_tokens] result so far, after each step. Stop when you like."""
    sampler = make_sampler(temperature, top_k, top_p, vocab_size)
    _check_sizes(batch_size, prefill_chunk)
    programs, requests = _prepare(model, prompts, max_new_tokens, sampler, stop_tokens, key, False)
    answers = Answers(model, requests.prompts, requests.limits.max(), False)
    if requests.limits.any():
        for _ in _scheduler(programs, requests, answers, batch_size, prefill_chunk).run(steps=1):
            yield answers.result()


def _check_sizes(batch_size: int | None, prefill_chunk: int) -> None:
    sizes = SimpleNamespace(batch_size=batch_size, prefill_chunk=prefill_chunk)
    require_integers(sizes, "prefill_chunk", *["batch_size"] * (batch_size is not None))


@standard_promotion()
def _prepare(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    sampler: Sampler,
    stop_tokens: Sequence[int] | None,
    key: Array | None,
    record: bool,
) -> tuple[Programs, Requests]:
    """Checks the arguments, and puts the weights where decoding needs them."""
    size, rows = model.config.vocab_size, [np.asarray(prompt) for prompt in prompts]
    require(rows, "prompts is empty")
    for i, row in enumerate(rows):
        require(row.ndim == 1 and row.size, f"prompts[{i}] must be a non-empty list of token ids")
        require_ids(f"prompts[{i}]", row, size)
    limits = _limits(max_new_tokens, len(rows))
    require(not record or limits.all(), "record=True needs max_new_tokens of at least 1")
    require(sampler.is_greedy or key is not None, "sampling at a temperature above 0 needs key=")
    stops = np.asarray([] if stop_tokens is None else list(stop_tokens))
    if stops.size:
        require_ids("stop_tokens", stops, size)
    key_data, key_type = _keys(None if sampler.is_greedy else key, len(rows))
    is_stop = np.isin(np.arange(size), stops)
    programs = Programs(*_placed(model), sampler, is_stop, key_type, record)
    return programs, Requests([row.astype(np.int32) for row in rows], limits, key_data)


def _limits(max_new_tokens: Any, count: int) -> Int[np.ndarray, " requests"]:
    limits = np.asarray(max_new_tokens)
    require(
        limits.shape in ((), (count,)),
        f"max_new_tokens must be one number, or {count}: one per prompt; got {limits.shape}",
    )
    require_integers(SimpleNamespace(max_new_tokens=limits.min()), "max_new_tokens", at_least=0)
    return np.broadcast_to(limits, count).astype(np.int32)


def _keys(key: Array | None, count: int) -> tuple[Any, Any]:
    """Each request's key as integers, on the host unless it is traced, and the kind of key."""
    if key is None:
        return np.zeros((count, 2), np.uint32), "threefry2x32"
    is_one = key.ndim == (key.dtype == jnp.uint32)
    # More keys than needed, so that other numbers of prompts compile nothing.
    keys = row_keys(key, max(next_power_of_two(count), 256) if is_one else count)
    data = replicated(jax.random.key_data(keys))
    return (data if is_tracing() else np.asarray(data))[:count], jax.random.key_impl(keys)


def _placed(model: Decoder) -> tuple[Decoder, Layout]:
    layout = model.layout()
    if not layout.axes:
        return model, layout
    dtypes = narrowed_dtypes(model, None)
    dtypes.layers = nnx.data(narrowed_dtypes(model.layers, model.dtype))
    mlps = (x for _, x in nnx.iter_modules(model) if isinstance(x, MLP | Experts))
    can_split = all(_is_elementwise(x.activation, x.gate is not None) for x in mlps)
    return for_generation(model, layout, dtypes, can_split)


_is_elementwise = functools.cache(is_elementwise)


def _scheduler(
    programs: Programs, requests: Requests, answers: Answers, batch_size: int | None, chunk: int
) -> Scheduler:
    lengths = np.array([len(requests.prompts[samples[0]]) for samples in requests.by_prompt()])
    limits = requests.limits[requests.limits > 0]
    shapes = choose_shapes(programs.model, programs.layout, lengths, limits, batch_size, chunk)
    return Scheduler(programs, requests, shapes, answers)


def _in_fixed_batches(
    programs: Programs, requests: Requests, batch_size: int | None, prefill_chunk: int
) -> Generation:
    """Under `jit` the host cannot tell when a row ends, so each batch runs until all have."""
    longest, new = max(map(len, requests.prompts)), int(requests.limits.max())
    chunk = min(max(next_power_of_two(longest), SHORTEST), prefill_chunk)

    def batch(own: slice) -> Generation:
        prompts, limits = requests.prompts[own], requests.limits[own]
        rows, noted = programs.prefill(prompts, chunk, longest + new)
        progress = Progress(requests.key_data[own], np.zeros_like(limits), limits)
        _, results = programs.decode(rows, progress, new, new, len(prompts))
        noted, (output, _) = replicated((noted, results))
        columns = np.array([[len(prompt)] for prompt in prompts]) + np.arange(new)

        def join(before: Array, after: Array) -> Array:
            return before[:, : longest + new].at[np.arange(len(after))[:, None], columns].set(after)

        return output._replace(selections=jax.tree.map(join, noted, output.selections))

    size = batch_size or len(requests.prompts)
    batches = (batch(slice(i, i + size)) for i in range(0, len(requests.prompts), size))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *batches)
