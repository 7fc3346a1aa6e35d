"""KV compression: pools each complete group of tokens into one entry."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.common import ceil_div, take_rows
from moe_jax.kernels.devices import by_token
from moe_jax.kernels.fusion import materialized
from moe_jax.layers.attention.kv_cache import extend_history
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import Linear, RMSNorm
from moe_jax.sharding import Context


class CompressorCache(NamedTuple):
    entries: Float[Array, "batch capacity width"]
    recent: Float[Array, "batch slots_less_one projected"]
    """Values and gates of the tokens that a coming entry may pool."""


class Compressor(nnx.Module):
    """Pools [batch, seq, d_model] tokens into [batch, seq // ratio, width] KV entries.

    Groups start at a document's first token, and an entry belongs to its last token. In a
    "sparse" layer entries overlap: each also pools the group before its own, through the first
    half of twice as many channels. `config` is a `CompressedAttentionConfig`, and the options
    are `Layer`'s.
    """

    def __init__(
        self, d_model: int, width: int, config: Any, *, dtype: Any = None, **options: Any
    ) -> None:
        self.config, self.width, self.dtype, init = config, width, dtype, Init(**options)
        self.groups = 2 if config.kind == "sparse" else 1
        self.value = Linear(d_model, self.groups * width, init)
        self.norm = RMSNorm(width, init)
        self._create_other_weights(d_model, init)

    def _create_other_weights(self, d_model: int, init: Init) -> None:
        channels = self.groups * self.width
        self.gate = Linear(d_model, channels, init)
        self.phase_bias = nnx.Param(jnp.zeros((self.config.ratio, channels), jnp.float32))

    @property
    def entry_width(self) -> int:
        return self.width

    @standard_promotion()
    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        position: Int[Array, "batch seq"],
        real: Bool[Array, "batch seq"],
        cache: CompressorCache | None = None,
        ctx: Context | None = None,
    ) -> tuple[Float[Array, "batch entries width"], Span, CompressorCache | None]:
        """Returns each sequence's entries in order, those that each token sees, and the cache.

        With a cache, a sequence's real tokens come first and continue its one document.
        """
        ratio, (batch, length), x = self.config.ratio, real.shape, x.astype(self.dtype or x.dtype)
        if ctx is not None and ctx.layout.shards.count > 1:
            return *self._across_devices(x, ctx), None
        projected, (ended, seen) = self._project(x), self._count(position, real)
        if cache is None:
            entries = self._pool(projected, position, ended, length // ratio).astype(x.dtype)
            return entries, Span(ended - seen, ended), None

        projected, recent = extend_history(cache.recent, projected, real.sum(1))
        new = jnp.arange(ceil_div(length, ratio))
        slots = jnp.where(
            new < ended[:, -1:], position[:, :1] // ratio + new, cache.entries.shape[1]
        )
        pooled = self._pool(projected, position, ended, len(new)).astype(x.dtype)
        entries = cache.entries.at[jnp.arange(batch)[:, None], slots].set(pooled, mode="drop")
        return entries, Span(jnp.zeros_like(seen), seen), CompressorCache(entries, recent)

    def _across_devices(self, x: Array, ctx: Context) -> tuple[Array, Span]:
        """A device pools the entries that end among its own tokens, and gathers the others."""
        pieces, own, ratio = ctx.layout.shards, ctx.documents, self.config.ratio
        length = x.shape[1] // pieces.per_device
        is_aligned = not own.extent.packed and length % ratio == 0
        halo = self.groups * ratio - (ratio if is_aligned else 1)
        projected = lax.collapse(pieces.with_halo(self._project(x), halo), 0, 2)
        position, real = (a.reshape(-1, length) for a in (own.position, own.real))
        pooled = self._pool(
            projected, position, self._count(position, real)[0], ceil_div(length, ratio)
        )
        entries = pieces.gather(pooled.reshape(len(x), -1, self.entry_width).astype(x.dtype))

        ended, seen = self._count(ctx.sequences.position, ctx.sequences.real)
        if not is_aligned:
            entries = _close_gaps(entries, ended[:, length - 1 :: length], ended.shape[1] // ratio)
        return entries, pieces.take(Span(ended - seen, ended))

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> CompressorCache:
        slots = self.groups * self.config.ratio
        return CompressorCache(
            jnp.zeros((batch, ceil_div(capacity, self.config.ratio), self.entry_width), dtype),
            jnp.zeros((batch, slots - 1, 2 * self.groups * self.width), jnp.float32),
        )

    def _project(self, x: Array) -> Array:
        return jnp.concatenate([self.value.in_float32(x), self.gate.in_float32(x)], axis=-1)

    def _count(self, position: Array, real: Array) -> tuple[Array, Array]:
        """The entries that have ended by each token: in its sequence, and in its document."""
        ratio = self.config.ratio
        ended = jnp.cumsum(real & (position % ratio == ratio - 1), axis=1, dtype=jnp.int32)
        return materialized((ended, jnp.where(real, (position + 1) // ratio, 0)))

    def _pool(self, projected: Array, position: Array, ended: Array, count: int) -> Array:
        """The first `count` entries of each sequence; zero past those that it has."""
        ratio, (batch, length) = self.config.ratio, position.shape
        if not count:
            return jnp.zeros((batch, 0, self.entry_width))
        entry, last_token = jnp.arange(count), _last_tokens(ended, count)
        first_position = materialized(_rows(position, last_token) - (ratio - 1))

        history = projected.shape[1] - length
        slots = history + last_token[..., None] + jnp.arange(1 - self.groups * ratio, 1)
        # Group g of an entry's slots reads part g of the channels.
        part = jnp.arange(self.groups * ratio) // ratio
        parts = projected.reshape(batch, -1, 2, self.groups, self.width)
        parts = parts.swapaxes(2, 3).reshape(batch, -1, 2, self.width)
        pooled = _rows(parts, (slots.clip(0) * self.groups + part).reshape(batch, -1))
        values, gates = jnp.unstack(materialized(pooled.reshape(*slots.shape, 2, -1)), axis=3)
        entries = self._entries(values, gates, first_position)
        return materialized(jnp.where((entry < ended[:, -1:])[..., None], entries, 0))

    def _entries(self, values: Array, gates: Array, first_position: Array) -> Array:
        """From the [batch, entries, slots, width] tokens that each entry pools."""
        ratio = self.config.ratio
        part = jnp.arange(self.groups * ratio) // ratio
        phase_bias = self.phase_bias[...].reshape(ratio, self.groups, self.width)
        gates += phase_bias.swapaxes(0, 1).reshape(-1, self.width)

        in_document = ((first_position[..., None] > 0) | (part == self.groups - 1))[..., None]
        gates, values = jnp.where(in_document, gates, MASKED), jnp.where(in_document, values, 0)
        gates, values = materialized((gates, values))
        pooled = self.norm(materialized(pool(gates, values)))
        return self.config.rope.rotate_tail(pooled, first_position, self.config.rope_dim)


def pool(gates: Array, values: Array) -> Array:
    """The mean of each entry's [slots, width] values, weighted by a softmax of its gates."""
    return by_token(lambda g, v: (jax.nn.softmax(g, axis=-2) * v).sum(-2), gates, values)


def _close_gaps(
    entries: Float[Array, "batch pieces_times_room width"],
    ended: Int[Array, "batch pieces"],
    count: int,
) -> Float[Array, "batch count width"]:
    """A piece has room for more entries than it may hold; a span needs them end to end."""
    entry, room = jnp.arange(count), entries.shape[1] // ended.shape[1]
    gaps = room - jnp.diff(ended, axis=1, prepend=0)
    place = entry + jnp.where(ended[:, None] <= entry[:, None], gaps[:, None], 0).sum(2)
    return materialized(_rows(entries, place))


def _last_tokens(ended: Int[Array, "batch seq"], count: int) -> Int[Array, "batch count"]:
    """Of each entry, and the first token for one that never ends."""
    entry = jnp.where(jnp.diff(ended, axis=1, prepend=0) > 0, ended - 1, count)

    def place(entry: Array) -> Array:
        last, tokens = jnp.zeros(count, jnp.int32), jnp.arange(len(entry), dtype=jnp.int32)
        return last.at[entry].set(tokens, mode="drop", wrap_negative_indices=False)

    return jax.vmap(place)(entry)


def _rows(x: Array, index: Int[Array, "batch rows"]) -> Array:
    """`x[b, index[b]]`, and zeros for an index out of range."""
    return jax.vmap(take_rows)(x, materialized(index))
