"""The grouped matmuls that JAX ships for TPU (megablox)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array

from moe_jax.kernels.common import round_up
from moe_jax.varying import without_types


@dataclasses.dataclass(frozen=True)
class Megablox:
    row_multiple: int = 256
    interpret: Any = False

    @staticmethod
    def obstacle(dtype: jnp.dtype, d_model: int, d_expert: int) -> str | None:
        """Why the kernel cannot take this problem, or None."""
        if dtype not in (jnp.bfloat16, jnp.float32):
            return f"it takes bfloat16 or float32, not {dtype}"
        return None

    def _tiling(self, a: int, b: int, dtype: jnp.dtype) -> tuple[int, int, int]:
        # Double-buffered blocks and the accumulator stay inside the default 16 MiB of VMEM.
        widest = 1024 if dtype == jnp.bfloat16 else 512
        return self.row_multiple, min(round_up(a, 128), widest), min(round_up(b, 128), widest)

    def matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        tiling = self._tiling(rows.shape[1], matrices.shape[1 if transpose else 2], rows.dtype)
        return without_types(
            gmm,
            rows,
            matrices,
            sizes,
            preferred_element_type=rows.dtype,
            tiling=tiling,
            transpose_rhs=transpose,
            interpret=self.interpret,
        )

    def outer(self, left: Array, right: Array, sizes: Array) -> Array:
        tiling = self._tiling(left.shape[1], right.shape[1], left.dtype)
        return without_types(
            tgmm,
            left.T,
            right,
            sizes,
            preferred_element_type=left.dtype,
            tiling=tiling,
            interpret=self.interpret,
        )
