"""The grouped matmuls that JAX ships for Hopper GPUs (Mosaic GPU)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.varying import without_types


def _block(width: int) -> int:
    return 128 if width % 128 == 0 else 64


@dataclasses.dataclass(frozen=True)
class HopperRaggedDot:
    row_multiple: int = 128

    @staticmethod
    def obstacle(dtype: jnp.dtype, d_model: int, d_expert: int) -> str | None:
        """Why the kernel cannot take this problem, or None."""
        if jax.__version_info__ < (0, 11, 2):
            return f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 or float16, not {dtype}"
        if d_model % 64 or d_expert % 64:
            return f"d_model ({d_model}) and d_expert ({d_expert}) must be multiples of 64"
        return None

    def matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array:
        # Imported late: these modules load JAX's test utilities.
        from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

        return without_types(
            ragged_dot,
            rows,
            matrices,
            group_sizes=sizes,
            block_m=self.row_multiple,
            block_n=_block(matrices.shape[1 if transpose else 2]),
            block_k=64,
            max_concurrent_steps=4,
            grid_block_n=1,
            transpose_rhs=transpose,
        )

    def outer(self, left: Array, right: Array, sizes: Array) -> Array:
        from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

        return without_types(
            transposed_ragged_dot,
            left,
            right,
            group_sizes=sizes,
            block_m=64,
            block_n=_block(right.shape[1]),
            block_k=64,
            max_concurrent_steps=4,
            grid_block_n=1,
        )
