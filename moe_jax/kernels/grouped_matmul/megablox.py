"""megablox, the grouped matmul that JAX ships for TPUs."""

import dataclasses

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array

from moe_jax.kernels.chunks import even_chunk
from moe_jax.kernels.common import TPU_DTYPES, Kernel, round_up
from moe_jax.kernels.external import without_types
from moe_jax.kernels.grouped_matmul.backend import Unfused


@dataclasses.dataclass(frozen=True)
class Kernels(Unfused, Kernel):
    row_multiple: int = 256

    name, dtypes = "megablox", TPU_DTYPES

    def ragged_matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        tiling = self._tiling(rows.shape[1], matrices.shape[1 if transpose else 2], rows.dtype)
        options = {"preferred_element_type": rows.dtype, "tiling": tiling}
        return without_types(gmm, rows, matrices, sizes, transpose_rhs=transpose, **options)

    def ragged_outer(self, left: Array, right: Array, sizes: Array) -> Array:
        tiling = self._tiling(left.shape[1], right.shape[1], left.dtype)
        options = {"preferred_element_type": left.dtype, "tiling": tiling}
        return without_types(tgmm, left.T, right, sizes, **options)

    def _tiling(self, a: int, b: int, dtype: jnp.dtype) -> tuple[int, ...]:
        # Double-buffered blocks and the accumulator stay inside the default 16 MiB of VMEM.
        widest = 1024 if dtype == jnp.bfloat16 else 512
        # Equal tiles, so that the last is not mostly padding.
        return self.row_multiple, *(round_up(even_chunk(n, widest), 128) for n in (a, b))
