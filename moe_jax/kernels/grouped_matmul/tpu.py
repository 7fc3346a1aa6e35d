"""The experts' matmuls on TPU.

A block holds whole columns of an expert's matrices, which therefore stay in VMEM for all of
that expert's tiles of rows. XLA gathers the tokens: a DMA for each row would cost more.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from moe_jax.kernels.common import TPU_DTYPES, largest_tile
from moe_jax.kernels.grouped_matmul.backend import Epilogue, Fused, Outputs, Rows, Term, add_up
from moe_jax.kernels.grouped_matmul.sorting import Groups
from moe_jax.kernels.tpu import BLOCK_BYTES, LANES, compiler_params, contract


@dataclasses.dataclass(frozen=True)
class Kernels(Fused):
    tile: int = 256
    columns: int = 1024
    """At most; fewer if VMEM does not hold them."""

    name, dtypes = "tpu", TPU_DTYPES

    def tiled_matmul(
        self,
        groups: Groups,
        terms: Sequence[Term],
        weights: Array,
        side_inputs: Sequence[Array],
        *,
        epilogue: Epilogue,
        shapes: Outputs,
        transpose: bool,
    ) -> Outputs:
        (rows, width), dtype = shapes.outputs[0].shape, terms[0].rows.array.dtype
        depths = [term.rows.array.shape[1] for term in terms]
        room = BLOCK_BYTES // (2 * dtype.itemsize) - self.tile * (sum(depths) + 4 * LANES)
        tiles = len(side_inputs) + len(shapes.outputs)
        fitting = room // (sum(depths) * len(terms[0].matrices) + self.tile * tiles)
        self.require_support(None if fitting >= LANES else f"rows of {sum(depths)} overflow VMEM")
        columns = largest_tile(width, min(self.columns, fitting), LANES)

        def of_term(depth: int, term: Term) -> Term:
            matrix: Any = pl.BlockSpec((None, depth, columns), lambda j, i, e: (e[i], 0, j))
            if transpose:
                matrix = pl.BlockSpec((None, columns, depth), lambda j, i, e: (e[i], j, 0))
            return Term(Rows(whole_rows(depth)), [matrix] * len(term.matrices))

        def whole_rows(width: int) -> Any:
            return pl.BlockSpec((self.tile, width), lambda j, i, _: (i, 0))

        tile = pl.BlockSpec((self.tile, columns), lambda j, i, _: (i, j))
        outputs: Any = [[jax.ShapeDtypeStruct((rows, width), dtype) for _ in shapes.outputs]]
        out_specs: Any = [[tile] * len(shapes.outputs)]
        if shapes.row_sums is not None:
            outputs.append(jax.ShapeDtypeStruct((width // columns, 1, rows), jnp.float32))
            out_specs.append(pl.BlockSpec((None, 1, self.tile), lambda j, i, _: (j, 0, i)))
        experts, used = groups.tiles(self.tile)
        outputs, *sums = pl.pallas_call(
            partial(_matmul, epilogue, transpose),
            outputs,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(width // columns, jnp.maximum(used[0], 1)),
                in_specs=[
                    list(map(of_term, depths, terms)),
                    whole_rows(1),
                    [tile] * len(side_inputs),
                ],
                out_specs=out_specs,
            ),
            compiler_params=compiler_params("parallel", "arbitrary"),
            name="experts_matmul",
        )(experts, terms, weights[:, None], side_inputs)
        return Outputs(outputs, sums[0][:, 0].T if sums else None)

    def tiled_outer(
        self, groups: Groups, left: Rows, rights: Sequence[Rows], *, dtype: Any
    ) -> Sequence[Array]:
        shape = _, a, b = len(groups.sizes), left.array.shape[1], rights[0].array.shape[1]
        height, columns = (largest_tile(n, min(self.columns, 1024), LANES) for n in (a, b))
        right = pl.BlockSpec((self.tile, columns), lambda i, j, t, *_: (t, j))
        output = pl.BlockSpec((None, height, columns), lambda i, j, t, e, _: (e[t], i, j))
        experts, used = groups.tiles(self.tile)
        used = jnp.maximum(used, 1)
        (outputs,) = pl.pallas_call(
            _outer,
            [[jax.ShapeDtypeStruct(shape, dtype) for _ in rights]],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(a // height, b // columns, used[0]),
                in_specs=[
                    pl.BlockSpec((self.tile, height), lambda i, j, t, *_: (t, i)),
                    [right] * len(rights),
                ],
                out_specs=[[output] * len(rights)],
                scratch_shapes=[[pltpu.VMEM((height, columns), jnp.float32)] * len(rights)],
            ),
            compiler_params=compiler_params("parallel", "parallel", "arbitrary"),
            name="experts_outer",
        )(experts, used, left.array, [right.array for right in rights])
        # No tile visits an expert without rows.
        return [jnp.where(groups.sizes[:, None, None] > 0, x, 0) for x in outputs]


def _matmul(epilogue: Epilogue, transpose: bool, *refs: Any) -> None:
    _, terms, weights, side_inputs, outputs, *sums = refs
    by_term = [
        [contract(rows.array[...], matrix[...], 1, int(transpose)) for matrix in matrices]
        for rows, matrices in terms
    ]
    products = [add_up(parts) for parts in zip(*by_term, strict=True)]
    weight = jnp.broadcast_to(weights[...], products[0].shape)
    tiles, row_sums = epilogue(products, [x[...].astype(jnp.float32) for x in side_inputs], weight)
    for tile, output in zip(tiles, outputs, strict=True):
        output[...] = tile.astype(output.dtype)
    if row_sums is not None:  # Stored along the lanes, where a vector takes no padding.
        by_lane = add_up(jnp.split(row_sums, row_sums.shape[1] // LANES, axis=1))
        sums[0][...] = by_lane.T.sum(axis=0, keepdims=True)


def _outer(experts: Any, used: Any, left: Any, rights: Any, outputs: Any, totals: Any) -> None:
    tile, last = pl.program_id(2), used[0] - 1

    @pl.when((tile == 0) | (experts[jnp.maximum(tile - 1, 0)] != experts[tile]))
    def _() -> None:
        for total in totals:
            total[...] = jnp.zeros_like(total)

    for total, right in zip(totals, rights, strict=True):
        total[...] += contract(left[...], right[...], 0, 0)

    @pl.when((tile == last) | (experts[jnp.minimum(tile + 1, last)] != experts[tile]))
    def _() -> None:
        for total, output in zip(totals, outputs, strict=True):
            output[...] = total[...].astype(output.dtype)
