"""Pools each complete group of tokens into one entry."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.common import ceil_div
from moe_jax.layers.basic import Linear, RMSNorm
from moe_jax.layers.compressed.config import CompressedAttentionConfig
from moe_jax.layers.compressed.history import extend_history


class CompressorCache(NamedTuple):
    entries: Float[Array, "batch capacity width"]
    recent: Float[Array, "batch slots_less_one projected"]
    """Values and gates of the tokens that a coming entry may pool."""


class Compressor(nnx.Module):
    """Groups start at a document's first token, and an entry belongs to its last token.

    In a "sparse" layer entries overlap: each also pools the group before its own, through
    the first half of twice as many channels.
    """

    def __init__(
        self,
        d_model: int,
        width: int,
        config: CompressedAttentionConfig,
        *,
        norm_eps: float = 1e-6,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.width = config, width
        self.groups = 2 if config.kind == "sparse" else 1
        self.value = Linear(d_model, self.groups * width, param_dtype=param_dtype, rngs=rngs)
        self.gate = Linear(d_model, self.groups * width, param_dtype=param_dtype, rngs=rngs)
        self.phase_bias = nnx.Param(jnp.zeros((config.ratio, self.groups * width), jnp.float32))
        self.norm = RMSNorm(width, eps=norm_eps, param_dtype=param_dtype)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        position: Int[Array, "batch seq"],
        real: Bool[Array, "batch seq"],
        cache: CompressorCache | None = None,
    ) -> tuple[Float[Array, "batch entries width"], Span, CompressorCache | None]:
        """Returns each row's entries in order, those that each token sees, and the cache.

        With a cache, a row's real tokens come first and continue its one document.
        """
        ratio, (batch, length) = self.config.ratio, real.shape
        projected = jnp.concatenate([self.value.in_float32(x), self.gate.in_float32(x)], axis=-1)
        ended = jnp.cumsum(real & (position % ratio == ratio - 1), axis=1, dtype=jnp.int32)
        seen = jnp.where(real, (position + 1) // ratio, 0)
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

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> CompressorCache:
        slots = self.groups * self.config.ratio
        return CompressorCache(
            jnp.zeros((batch, ceil_div(capacity, self.config.ratio), self.width), dtype),
            jnp.zeros((batch, slots - 1, 2 * self.groups * self.width), jnp.float32),
        )

    def _pool(self, projected: Array, position: Array, ended: Array, count: int) -> Array:
        """The first `count` entries of each row; zero past those that the row has."""
        ratio, (batch, length) = self.config.ratio, position.shape
        if not count:
            return jnp.zeros((batch, 0, self.width))
        row, entry = jnp.arange(batch)[:, None], jnp.arange(count)
        last_token = jax.vmap(jnp.searchsorted, (0, None))(ended, entry + 1).clip(max=length - 1)
        first_position = position[row, last_token] - (ratio - 1)

        history = projected.shape[1] - length
        slots = history + last_token[..., None] + jnp.arange(1 - self.groups * ratio, 1)
        # Group g of an entry's slots reads part g of the channels.
        part = jnp.arange(self.groups * ratio) // ratio
        parts = projected.reshape(batch, -1, 2, self.groups, self.width)
        values, gates = (parts[:, :, i][row[..., None], slots.clip(0), part] for i in range(2))
        phase_bias = self.phase_bias[...].reshape(ratio, self.groups, self.width)
        gates += phase_bias.swapaxes(0, 1).reshape(-1, self.width)

        in_document = ((first_position[..., None] > 0) | (part == self.groups - 1))[..., None]
        shares = jax.nn.softmax(jnp.where(in_document, gates, MASKED), axis=2)
        pooled = self.norm((shares * jnp.where(in_document, values, 0)).sum(2))
        entries = self.config.rope.rotate_tail(pooled, first_position, self.config.rope_dim)
        return jnp.where((entry < ended[:, -1:])[..., None], entries, 0)
