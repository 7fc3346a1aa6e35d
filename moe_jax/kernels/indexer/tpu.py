"""The indexer's scores on TPU: a tile of them adds up its heads in VMEM."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from moe_jax.kernels.common import TPU_DTYPES
from moe_jax.kernels.indexer.tiled import TiledScores
from moe_jax.kernels.tpu import compiler_params, contract


@dataclasses.dataclass(frozen=True)
class Kernels(TiledScores):
    rows: int = 256
    columns: int = 512

    name, dtypes = "tpu", TPU_DTYPES

    def tiled_scores(self, queries: Array, weights: Array, keys: Array, needed: Array) -> Array:
        def per_query(x: Array) -> Any:
            return pl.BlockSpec((None, self.rows, x.shape[2]), lambda b, i, j, _: (b, i, 0))

        of_keys = pl.BlockSpec((None, self.columns, keys.shape[2]), lambda b, i, j, _: (b, j, 0))
        return pl.pallas_call(
            _scores,
            jax.ShapeDtypeStruct((*queries.shape[:2], keys.shape[1]), jnp.float32),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=needed.shape,
                in_specs=[per_query(queries), per_query(weights), of_keys],
                out_specs=pl.BlockSpec(
                    (None, self.rows, self.columns), lambda b, i, j, _: (b, i, j)
                ),
            ),
            compiler_params=compiler_params("parallel", "parallel", "parallel"),
            name="indexer_scores",
        )(needed.ravel(), queries, weights, keys)


def _scores(needed: Any, queries: Any, weights: Any, keys: Any, scores: Any) -> None:
    tile = pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)

    @pl.when(needed[tile * pl.num_programs(2) + pl.program_id(2)] != 0)
    def _() -> None:
        total, width = jnp.zeros(scores.shape, jnp.float32), keys.shape[1]
        for head in range(weights.shape[1]):
            dots = contract(queries[:, pl.ds(head * width, width)], keys[...], 1, 1)
            total += jnp.maximum(dots, 0) * weights[:, pl.ds(head, 1)]
        scores[...] = total
