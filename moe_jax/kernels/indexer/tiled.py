"""Brings the operands of the Pallas kernels to their tile grid, and finds the tiles to skip."""

import abc

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Kernel, pad_axis, pad_to_multiples, round_up
from moe_jax.kernels.external import without_types
from moe_jax.kernels.indexer.inputs import IndexInputs


class TiledScores(Kernel, abc.ABC):
    rows: int
    columns: int

    @abc.abstractmethod
    def tiled_scores(
        self,
        queries: Float[Array, "batch seq heads_times_d"],
        weights: Float[Array, "batch seq heads"],
        keys: Float[Array, "batch entries d"],
        needed: Int[Array, "batch row_tiles column_tiles"],
    ) -> Float[Array, "batch seq entries"]: ...

    def scores(self, index: IndexInputs, visible: Span) -> Float[Array, "batch seq entries"]:
        """Undefined where an entry is not visible."""
        (batch, length, _), count = index.weights.shape, index.keys.shape[1]
        queries, weights, first, stop = (
            pad_axis(x, 1, round_up(length, self.rows))
            for x in (pad_to_multiples(index.queries, 128), index.weights, *visible)
        )
        keys = pad_to_multiples(index.keys.astype(queries.dtype), self.columns, 128)
        starts = jnp.arange(0, keys.shape[1], self.columns)
        meets = jnp.maximum(first[..., None], starts) < jnp.minimum(
            stop[..., None], starts + self.columns
        )
        needed = meets.reshape(batch, -1, self.rows, len(starts)).any(2).astype(jnp.int32)
        operands = lax.collapse(queries, 2), weights.astype(jnp.float32), keys, needed
        return without_types(self.tiled_scores, *operands)[:, :length, :count]
