"""Where each token stands in its document."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from moe_jax.errors import require_shape


class Documents(NamedTuple):
    """A document is a run of equal `segment_ids` in one row; id 0 is padding."""

    real: Bool[Array, "batch seq"]
    start: Int[Array, "batch seq"]
    """Index in the row of the document's first token."""
    position: Int[Array, "batch seq"]
    """Counted from the document's first token; 0 on padding."""

    @property
    def is_first(self) -> Bool[Array, "batch seq"]:
        return self.real & (self.position == 0)


def find_documents(segment_ids: ArrayLike | None, shape: tuple[int, ...]) -> Documents:
    """Without `segment_ids`, each row is one document."""
    index = jnp.broadcast_to(jnp.arange(shape[1], dtype=jnp.int32), shape)
    if segment_ids is None:
        return Documents(jnp.ones(shape, bool), jnp.zeros_like(index), index)
    ids = jnp.asarray(segment_ids)
    require_shape("segment_ids", ids, shape)
    real = ids != 0
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
    return Documents(real, start, jnp.where(real, index - start, 0))
