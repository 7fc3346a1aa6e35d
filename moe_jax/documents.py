"""Where each token stands in its document, and in the global batch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from moe_jax.errors import require, require_shape


class Extent(NamedTuple):
    """The global batch that some tokens are part of."""

    shape: tuple[int, ...]
    """[batch, seq] as the caller gave it, before any padding for a mesh."""
    packed: bool
    """Whether the caller gave `segment_ids`."""
    axes: tuple[str, ...] = ()
    """The mesh axes over which devices hold other tokens of the batch."""
    row_axes: tuple[str, ...] = ()
    """Those over which they hold other tokens of the same rows."""
    pieces: int = 1
    """The equal pieces into which those axes cut a row."""
    own_pieces: int = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Documents:
    """A document is a run of equal `segment_ids` in one row; id 0 is padding.

    Every index counts in the global batch, whichever of its tokens these are.
    """

    real: Bool[Array, "batch seq"]
    row: Int[Array, "batch seq"]
    index: Int[Array, "batch seq"]
    """In the row."""
    start: Int[Array, "batch seq"]
    """The index of the document's first token."""
    real_before: Int[Array, "batch seq"]
    """Real tokens earlier in the row."""
    extent: Extent = dataclasses.field(metadata={"static": True})
    faulty: Bool[Array, "batch seq"] | None = None
    """Where an id is negative, and `jit` hid that from `checked_segment_ids`."""

    @property
    def position(self) -> Int[Array, "batch seq"]:
        """Counted from the document's first token; 0 on padding."""
        return jnp.where(self.real, self.index - self.start, 0)

    @property
    def is_first(self) -> Bool[Array, "batch seq"]:
        return self.real & (self.index == self.start)

    @property
    def number(self) -> Int[Array, "batch seq"]:
        """The token's place in the flattened batch."""
        return self.row * self.extent.shape[1] + self.index

    def zero_padding(self, x: Array) -> Array:
        """Even a NaN on padding must reach no real token."""
        return jnp.where(self.real[..., None], self.nan_if_faulty(x), 0)

    def nan_if_faulty(self, x: Array) -> Array:
        return x if self.faulty is None else jnp.where(self.faulty[..., None], jnp.nan, x)


def checked_segment_ids(segment_ids: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """A caller's `segment_ids`, as an array. Refuses those that mark padding by another rule."""
    if segment_ids is None:
        return None
    ids: Any = segment_ids if isinstance(segment_ids, jax.Array) else np.asarray(segment_ids)
    require_shape("segment_ids", ids, shape)
    rule = "segment_ids must be 0 on padding, and a positive integer on each document's tokens"
    is_traced = isinstance(ids, jax.core.Tracer)
    if jnp.issubdtype(ids.dtype, jnp.floating):
        # An additive mask is 0 on real tokens, so without padding it is 0 everywhere.
        with jax.ensure_compile_time_eval():
            require(
                not is_traced and ids.any() and ((ids >= 0) & (ids == ids.round())).all(),
                f"{rule}; got {ids.dtype}. Pass integers, or for an additive mask `mask == 0`",
            )
            ids = ids.astype(np.int32)
    elif not is_traced and ids.size:
        with jax.ensure_compile_time_eval():
            least = int(ids.min())
        require(least >= 0, f"{rule}; got {least}. If -1 marks padding, pass `segment_ids + 1`")
    return jnp.asarray(ids)


def find_documents(segment_ids: ArrayLike | None, shape: tuple[int, ...]) -> Documents:
    """Without `segment_ids`, each row is one document."""
    row, index = jnp.indices(shape, jnp.int32)
    extent = Extent(tuple(shape), packed=segment_ids is not None)
    if segment_ids is None:
        return Documents(jnp.ones(shape, bool), row, index, jnp.zeros_like(index), index, extent)
    ids = jnp.asarray(segment_ids)
    require_shape("segment_ids", ids, shape)
    real = ids != 0
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
    real_before = jnp.cumsum(real, axis=1, dtype=jnp.int32) - real
    faulty = None if ids.dtype == bool else ids < 0
    return Documents(real, row, index, start, real_before, extent, faulty)


def zero_padded_ids(ids: Any, segment_ids: Any) -> Any:
    """Padding may hold any id. NumPy arrays stay such, so that `jit` does not hide their values."""
    require_shape("segment_ids", segment_ids, ids.shape)
    if jax.sharding.get_abstract_mesh().explicit_axes and isinstance(segment_ids, jax.Array):
        segment_ids = jax.sharding.reshard(segment_ids, jax.typeof(ids).sharding.spec)
    return ids * (segment_ids != 0)
