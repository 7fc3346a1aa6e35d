"""One step of decoding into a cache that keeps a row per token."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.chunks import Span


class CacheStep(NamedTuple):
    length: Int[Array, " batch"]
    """Tokens cached before this step."""
    real: Bool[Array, "batch seq"]
    capacity: int

    @property
    def position(self) -> Int[Array, "batch seq"]:
        return self.length[:, None] + jnp.cumsum(self.real, axis=1) - self.real

    @property
    def next_length(self) -> Int[Array, " batch"]:
        return self.length + self.real.sum(1, dtype=jnp.int32)

    @property
    def span(self) -> Span:
        stop = jnp.where(self.real, jnp.minimum(self.position + 1, self.capacity), 0)
        return Span(jnp.zeros_like(stop), stop)

    def write(self, cache: Array, rows: Array) -> Array:
        slots = jnp.where(self.real, self.position, self.capacity)
        return cache.at[jnp.arange(len(rows))[:, None], slots].set(rows, mode="drop")

    def checked(self, y: Array) -> Array:
        """NaN in a row that has overrun the cache."""
        return jnp.where((self.next_length > self.capacity)[:, None, None], jnp.nan, y)
