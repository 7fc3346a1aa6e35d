"""The keys that causal attention reads: from other devices in training, or from a KV cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels.attention import Causal
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.in_place import Slots
from moe_jax.sharding import Context


class KVCache(NamedTuple):
    """What each of the [batch] `length` tokens so far left: `arrays` of [batch, capacity, ...].

    Those that are `Slots` are updated in place, even inside the scan over layers.
    """

    length: Int[Array, " batch"]
    arrays: tuple[Any, ...]

    @classmethod
    def empty(cls, batch: int, capacity: int, dtype: DTypeLike, *shapes: Any) -> "KVCache":
        """An array for each of the `shapes` that one token has."""
        arrays = tuple(Slots.of(jnp.zeros((batch, capacity, *x), dtype)) for x in shapes)
        return cls(jnp.zeros(batch, jnp.int32), arrays)


def keys_so_far(
    ctx: Context, cache: KVCache | None, *new: Float[Array, "batch own *rest"]
) -> tuple[tuple[Float[Array, "batch keys *rest"], ...], Span, KVCache | None]:
    """From a device's own keys and values, each [batch, own, ...], to all that its queries read.

    Returns those, the `Span` of them that each query may see, and the next cache.
    """
    found, span, cache = keys_in_place(ctx, cache, *new)
    return tuple(x[...] for x in found), span, cache


def keys_in_place(
    ctx: Context, cache: KVCache | None, *new: Float[Array, "batch own *rest"]
) -> tuple[tuple[Any, ...], Span, KVCache | None]:
    """`keys_so_far`, with a cache's `Slots` in place of copies. `dense_attention` takes those."""
    if cache is None:
        return tuple(map(ctx.layout.shards.gather, new)), causal_span(ctx), None
    documents, capacity = ctx.documents, cache.arrays[0].shape[1]
    length = cache.length + documents.real.sum(1, dtype=jnp.int32)
    slots = jnp.where(documents.real, documents.position.clip(max=capacity - 1), capacity)

    def write(array: Any, own: Array) -> Any:
        own = jnp.where(jnp.expand_dims(length > capacity, range(1, own.ndim)), jnp.nan, own)
        if isinstance(array, Slots):
            return array.written(slots, own)
        return Slots(array, array.dtype).written(slots, own).stored

    arrays = tuple(map(write, cache.arrays, new))
    span = jax.tree.map(lambda a: a.clip(max=capacity), causal_span(ctx))
    return arrays, span, KVCache(length, arrays)


def causal_span(ctx: Context) -> Span:
    own = ctx.documents
    return Span(own.start, own.start + own.position + own.real)


def causal_pattern(ctx: Context, cache: Any, window: int | None = None) -> Causal | None:
    """The spans as kernels take them without a mask, if the queries are all of the keys."""
    starts = ctx.sequences.start if ctx.sequences.extent.packed else None
    return Causal(window, starts) if cache is None and not ctx.layout.context else None


def extend_history(
    history: Float[Array, "batch kept width"],
    new: Float[Array, "batch seq width"],
    real_tokens: Int[Array, " batch"],
) -> tuple[Float[Array, "batch kept_and_seq width"], Float[Array, "batch kept width"]]:
    """For a cache of only the last tokens: those and the new ones joined, and the next history.

    The real ones among the new come first.
    """
    joined = jnp.concatenate([history, new], axis=1)
    latest = real_tokens[:, None] + jnp.arange(history.shape[1])
    return joined, joined[jnp.arange(len(new))[:, None], latest]
