"""Updates to a frozen matrix: of low rank (LoRA; Hu et al. 2021, arXiv:2106.09685), or by row."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.products import project
from moe_jax.sharding import Axes, ShardedModule, new_weight


class Adapter(ShardedModule):
    """`scale * left @ right`, in float32 and zero at first. It stacks and shards as its matrix."""

    def __init__(
        self, matrix: nnx.Param, rank: int, scale: float, *, axes: Axes | None, rngs: nnx.Rngs
    ) -> None:
        (*stacked, d_in, d_out), (*outer, inputs, outputs) = matrix.shape, matrix.cuts
        init: dict[str, Any] = {"param_dtype": jnp.float32, "axes": axes, "kind": nnx.LoRAParam}
        self.left = new_weight(
            rngs.params(), (*stacked, d_in, rank), d_in**-0.5, (*outer, inputs, None), **init
        )
        self.right = new_weight(None, (*stacked, rank, d_out), 0, (*outer, None, outputs), **init)
        self.scale = scale

    @property
    def factors(self) -> tuple[Array, Array]:
        return self.left[...], self.scale * self.right[...]

    def __call__(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        left, right = self.factors
        return project(project(x, left).astype(x.dtype), right)

    def merged(self, matrix: Array) -> Array:
        """In float32, since a narrower matrix would round a small update away."""
        return matrix + jnp.matmul(*self.factors, precision=lax.Precision.HIGHEST)


class RowAdapter(ShardedModule):
    """An update to some tokens' rows of an embedding or a head, in float32 and zero at first."""

    def __init__(self, tokens: Sequence[int], d_model: int, *, axes: Axes | None) -> None:
        self.tokens = tuple(tokens)
        init: dict[str, Any] = {"param_dtype": jnp.float32, "axes": axes, "kind": nnx.LoRAParam}
        self.rows = new_weight(None, (len(tokens), d_model), 0, (None, None), **init)

    def added_to(self, part: Float[Array, "own d_model"], first: Any = 0) -> Array:
        """`part` holds the table's rows from token `first` on, and keeps its dtype."""
        rows = part.at[jnp.array(self.tokens) - first]
        update = self.rows[...].astype(part.dtype)
        return rows.add(update, mode="drop", wrap_negative_indices=False)

    def merged(self, table: Array) -> Array:
        return self.added_to(table.astype(jnp.float32))
