"""The compiled steps of generation: reading prompts, moving rows, and the decoding loop."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.invariance import batch_invariantly
from moe_jax.kernels.common import round_up
from moe_jax.kernels.matvec import compiler_options
from moe_jax.manual_axes import max_over, vary
from moe_jax.models.decoder import Decoder
from moe_jax.models.generation.results import Generation, empty_generation, no_selections
from moe_jax.models.replay import Selections
from moe_jax.models.sampling import Sampler
from moe_jax.sharding import Context, Layout, Results, gather_weights, run_sharded
from moe_jax.sharding.shard_map import Flattened


class Rows(NamedTuple):
    """A device's sequences: the head's input at the last token of each, and the layers' caches."""

    hidden: Float[Array, "rows d_model"]
    prefix: list[Any]
    period: list[Any]
    """Stacked over layers, so rows are their second axis."""

    def map(self, function: Callable[..., Array], *others: "Rows") -> "Rows":
        """`function(axis of the rows, array, *the others' arrays)`."""
        fields = zip((0, 0, 1), self, *others, strict=True)
        return Rows(*(jax.tree.map(partial(function, axis), *trees) for axis, *trees in fields))


class Progress(NamedTuple):
    """What each row is to draw. It is active while it has `drawn` less than its `limit`."""

    key_data: Any
    drawn: Any
    limit: Any


@dataclasses.dataclass(frozen=True)
class Programs:
    """The host's side of each step. A device along the batch axes, or lane, has rows of its own."""

    model: Decoder
    layout: Layout
    sampler: Sampler
    is_stop: Bool[np.ndarray, " vocab"]
    key_type: Any
    record: bool

    @cached_property
    def _weights(self) -> Flattened:
        return Flattened(*jax.tree.flatten(self.model))

    def blank(self, count: int, capacity: int) -> Rows:
        return self._run(_blank, self._weights, count, capacity=capacity).by_device

    def prefill(self, prompts: list[Any], chunk: int, capacity: int) -> tuple[Rows, Any]:
        """New rows that have read the prompts, of which some may be empty, and their choices."""
        tokens = np.zeros((len(prompts), round_up(capacity, chunk)), np.int32)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        inputs = {"tokens": tokens, "lengths": np.array(list(map(len, prompts)), np.int32)}
        options = {"chunk": chunk, "capacity": capacity, "record": self.record}
        results = self._run(_prefill, self._weights, len(prompts), by_sequence=inputs, **options)
        return results.by_device, results.by_sequence

    def admit(self, rows: Rows, ready: Rows, source: Int[np.ndarray, "lanes rows"]) -> Rows:
        """A row becomes a copy of its `source` among its lane's `ready` ones. With -1 it stays."""
        own = {"by_device": {"ready": ready}, "donated": {"rows": rows}}
        inputs = {"source": np.int32(source.ravel())}
        return self._run(_admit, None, source.size, by_sequence=inputs, **own).by_device

    def keep(self, rows: Rows, kept: Int[np.ndarray, "lanes fewer"]) -> Rows:
        inputs = {"by_device": {"rows": rows}, "by_sequence": {"kept": np.int32(kept.ravel())}}
        return self._run(_keep, None, kept.size, **inputs).by_device

    def decode(
        self, rows: Rows, progress: Progress, room: int, steps: int, endings: int
    ) -> tuple[Rows, tuple[Generation, Array]]:
        """Takes `steps` of at most `room`, or fewer once so many rows, or all, have ended.

        Also returns the new tokens, and the rows' limits, which a stop token has lowered.
        """
        results = self._run(
            _decode,
            self._weights,
            len(progress.limit),
            by_sequence={"progress": progress},
            shared={
                "sampler": self.sampler,
                "is_stop": self.is_stop,
                "until": np.array([steps, endings], np.int32),
            },
            donated={"rows": rows},
            compiler_options={} if self.layout.invariant else compiler_options(),
            key_type=self.key_type,
            room=room,
            record=self.record,
        )
        return results.by_device, results.by_sequence

    def _run(self, function: Any, model: Flattened | None, rows: int, **inputs: Any) -> Results:
        like = np.empty((rows, 1))
        return run_sharded(function, model, self.layout, like, train=False, **inputs)


def _blank(model: Decoder, ctx: Context, capacity: int) -> Results:
    count, split = len(ctx.sequences.real), len(model.layers.prefix)
    # Layers size a cache by the heads that they compute with. Nothing is gathered for shapes.
    cache = gather_weights(model.layers, ctx.layout).init_cache(count, capacity, model.dtype)
    # Any value would do. Without a current mesh, only a weight tells `jit` the devices.
    hidden = jnp.full((count, model.config.d_model), model.embedding[0, 0], model.dtype)
    return Results(by_device=vary(Rows(hidden, cache[:split], cache[split:]), ctx.layout.axes))


def _admit(_: None, ctx: Context, rows: Rows, ready: Rows, source: Array) -> Results:
    targets = jnp.argsort(source < 0)

    def copy(i: Array, axis: int, old: Array, new: Array) -> Array:
        row = lax.dynamic_index_in_dim(new, source[targets[i]], axis)
        return lax.dynamic_update_index_in_dim(old, row, targets[i], axis)

    count = (source >= 0).sum()
    rows = lax.fori_loop(0, count, lambda i, rows: rows.map(partial(copy, i), ready), rows)
    return Results(by_device=rows)


def _keep(_: None, ctx: Context, rows: Rows, kept: Array) -> Results:
    return Results(by_device=rows.map(lambda axis, x: x.take(kept, axis, mode="clip")))


def _prefill(
    model: Decoder,
    ctx: Context,
    tokens: Int[Array, "rows capacity"],
    lengths: Int[Array, " rows"],
    chunk: int,
    capacity: int,
    record: bool,
) -> Results:
    def read_chunk(index: Array, carry: tuple[Rows, Any]) -> tuple[Rows, Any]:
        (rows, noted), start = carry, index * chunk
        ids = lax.dynamic_slice_in_dim(tokens, start, chunk, axis=1)
        real = start + jnp.arange(chunk)[None] < lengths[:, None]
        rows, chosen = _advance(model, ctx, rows, ids, real)
        return rows, _written(noted, chosen, start) if record else None

    axes = ctx.layout.axes
    noted = vary(no_selections(model, *tokens.shape), axes) if record else None
    chunks = -(-max_over(vary(lengths.max(), axes), axes) // chunk)
    start = _blank(model, ctx, capacity).by_device, noted
    rows, noted = lax.fori_loop(0, chunks, read_chunk, start)
    return Results(by_device=rows, by_sequence=_of_lane(noted, ctx.layout))


class _Loop(NamedTuple):
    step: Array
    rows: Rows
    limit: Array
    new: Generation


def _decode(
    model: Decoder,
    ctx: Context,
    rows: Rows,
    progress: Progress,
    sampler: Sampler,
    is_stop: Array,
    until: Array,
    key_type: Any,
    room: int,
    record: bool,
) -> Results:
    layout, (steps, endings) = ctx.layout, until
    draw = _drawing(
        model, layout, sampler, jax.random.wrap_key_data(progress.key_data, impl=key_type)
    )

    def step(state: _Loop) -> _Loop:
        drawn = progress.drawn + state.new.lengths
        token, logprob = draw(state.rows.hidden, drawn)
        active = drawn < state.limit
        limit = jnp.where(active & is_stop[token], drawn + 1, state.limit)
        # A recording also reads each row's last token, whose choices nothing else needs.
        reads = active if record else drawn + 1 < limit
        rows, chosen = _advance(model, ctx, state.rows, token[:, None], reads[:, None])
        token, logprob = (jnp.where(active, x, 0)[:, None] for x in (token, logprob))
        tokens, logprobs, lengths, noted = state.new
        columns = token, logprob, chosen if record else None
        tokens, logprobs, noted = _written((tokens, logprobs, noted), columns, state.step)
        new = Generation(tokens, logprobs, lengths + active, noted)
        return _Loop(state.step + 1, rows, limit, new)

    def count_active(state: _Loop) -> Array:
        own = (progress.drawn + state.new.lengths < state.limit).sum()
        return lax.psum(own, layout.axes) // layout.size(layout.tensor)

    new = empty_generation(model, (len(progress.limit), room), room * record)
    start = _Loop(jnp.int32(0), rows, *vary((progress.limit, new), layout.axes))
    fewest = jnp.maximum(count_active(start) - endings, 0)
    end = lax.while_loop(lambda x: (x.step < steps) & (count_active(x) > fewest), step, start)
    return Results(by_device=end.rows, by_sequence=_of_lane((end.new, end.limit), layout))


def _drawing(model: Decoder, layout: Layout, sampler: Sampler, keys: Array) -> Callable[..., Any]:
    """From the head's input and the count of tokens so far, to a token and its log-probability."""
    head = model.head_on(layout)
    whole = head._replace(layout=layout.replace(tensor=()))

    def draw(hidden: Array, drawn: Array) -> tuple[Array, Array]:
        logits = head.logits(hidden)
        if layout.tensor:
            logits = lax.all_gather(logits, layout.tensor, axis=1, tiled=True)[:, : head.size]
        sample = partial(sampler, logits, keys, drawn)
        token = batch_invariantly(sample) if layout.invariant else sample()
        return token, whole.logprobs_from(logits, token)

    return draw


def _advance(
    model: Decoder, ctx: Context, rows: Rows, ids: Array, real: Bool[Array, "rows seq"]
) -> tuple[Rows, Selections]:
    """The rows after their real tokens, which come first, and those tokens' choices."""
    residual, stats, cache = model.residual(ctx.with_tokens(ids, real), rows.prefix + rows.period)
    last = jax.tree.map(lambda x: x[jnp.arange(len(x)), real.sum(1) - 1][:, None], residual)
    hidden = jnp.where(real[:, :1], model.readout(last, ctx.layout)[:, 0], rows.hidden)
    split = len(rows.prefix)
    return Rows(hidden, cache[:split], cache[split:]), stats.selections.layers_last()


def _written(tables: Any, columns: Any, start: Array) -> Any:
    write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    return jax.tree.map(write, tables, columns)


def _of_lane(tree: Any, layout: Layout) -> Any:
    """Values on which the tensor axes' devices agree, with the type that says so."""
    return jax.tree.map(partial(max_over, axes=layout.tensor), tree)
