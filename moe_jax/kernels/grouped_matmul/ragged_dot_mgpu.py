"""The grouped matmuls that JAX ships for Hopper, for installations without tokamax.

They multiply every tile of the buffer, used or not.
"""

import dataclasses
from typing import Any

from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot
from jaxtyping import Array

from moe_jax.kernels.common import GPU_DTYPES, Kernel, largest_tile
from moe_jax.kernels.devices import posing_as_the_default
from moe_jax.kernels.external import without_types
from moe_jax.kernels.grouped_matmul.backend import Unfused


@dataclasses.dataclass(frozen=True)
class Kernels(Unfused, Kernel):
    # With groups of whole tiles, the outer product reads no unwritten row.
    name, dtypes, tile, row_multiple = "ragged_dot_mgpu", GPU_DTYPES, 64, 128

    def ragged_matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        tiles = self._tiles(rows.shape[1], matrices.shape[1 if transpose else 2])
        options: Any = {"block_m": self.row_multiple, "transpose_rhs": transpose, **tiles}
        return without_types(
            lambda *x: ragged_dot(*x[:2], group_sizes=x[2], **options), rows, matrices, sizes
        )

    def ragged_outer(self, left: Array, right: Array, sizes: Array) -> Array:
        options: Any = {"block_m": 64, **self._tiles(left.shape[1], right.shape[1])}
        with posing_as_the_default():
            return without_types(
                lambda *x: transposed_ragged_dot(*x[:2], group_sizes=x[2], **options),
                *(left, right, sizes),
            )

    def _tiles(self, depth: int, columns: int) -> dict[str, int]:
        self.require_support("widths must be multiples of 64" * bool(depth % 64 or columns % 64))
        block = largest_tile(columns, 128, 64)
        # Neighbouring blocks take several tiles of columns, and so share their rows in the cache.
        across = largest_tile(columns // block, 8, 1)
        return {"block_n": block, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": across}
