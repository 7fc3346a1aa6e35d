"""Blocks of keys for batch invariance: of one size, and counted from a document's first key.

A query then meets its keys in the same groups wherever its document lies, in a row or a cache.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.in_place import as_bits
from moe_jax.kernels.support import Block
from moe_jax.manual_axes import vary_like

Carry = TypeVar("Carry")

KEY_BLOCK = 64


class DocumentBlock(Block):
    """A block with another `start` in each row."""

    def read(self, table: Float[Array, "batch rows *d"]) -> Float[Array, "batch keys *d"]:
        rows = jnp.arange(len(table))[:, None], self.start[:, None] + jnp.arange(self.mask.shape[2])
        bits = as_bits(table, table.dtype).at[rows]
        return bits.get(mode="clip", wrap_negative_indices=False).view(table.dtype)


def over_document_blocks(
    span: Span,
    origin: Int[Array, "batch seq"],
    body: Callable[[DocumentBlock, Carry], Carry],
    carry: Carry,
    size: int = KEY_BLOCK,
) -> Carry:
    """Folds `body` over the blocks that some query sees. Its blocks are counted from `origin`."""
    done = jnp.iinfo(jnp.int32).max // 2

    def until_stop(start: Array) -> Array:
        return jnp.where(jnp.maximum(start, span.first) < span.stop, start, done)

    def serve_earliest(state: Any) -> Any:
        wanted, carry = state
        start = wanted.min(1)
        is_served = wanted == start[:, None]
        mask = span.mask(start[:, None, None], size) & is_served[..., None]
        return until_stop(wanted + size * is_served), body(DocumentBlock(start, mask), carry)

    wanted = until_stop(span.first - (span.first - origin) % size)
    state = wanted, vary_like(carry, wanted)
    return lax.while_loop(lambda state: (state[0] < done).any(), serve_earliest, state)[1]
