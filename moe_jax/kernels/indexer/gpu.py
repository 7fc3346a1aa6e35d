"""The indexer's scores on Hopper.

A block keeps a tile of keys and streams 64 queries past them, a head at a time, so the sum
over heads stays in registers and needs no reduction across threads.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.kernels.common import GPU_DTYPES
from moe_jax.kernels.hopper import blocks
from moe_jax.kernels.hopper.blocks import MMA_ROWS, PER_ROW, Ring, Role, shared_tiles
from moe_jax.kernels.indexer.tiled import TiledScores


@dataclasses.dataclass(frozen=True)
class Kernels(TiledScores):
    columns: int = 256
    """Half of them are each multiplying warpgroup's."""
    stages: int = 4

    name, dtypes, rows = "gpu", GPU_DTYPES, MMA_ROWS

    def tiled_scores(self, queries: Array, weights: Array, keys: Array, needed: Array) -> Array:
        (batch, length, _), (_, count, width) = queries.shape, keys.shape
        self.require_support("its heads are at most 128 wide" * (width > 128))
        scratch = [
            Ring.allocate(1, readers=2),
            shared_tiles(self.columns, width, dtype=keys.dtype),
            Ring.allocate(self.stages, readers=2),
            shared_tiles(self.stages, MMA_ROWS, width, dtype=keys.dtype),
            shared_tiles(2, MMA_ROWS, self.columns // 2, dtype=jnp.float32),
        ]
        return blocks.launch(
            "indexer_scores",
            _scores,
            jax.ShapeDtypeStruct((batch, length, count), jnp.float32),
            scratch,
            blocks=blocks.count_blocks(needed.size),
            warpgroups=3,
        )(queries, weights.swapaxes(1, 2), keys, needed)


def _scores(*refs: Any) -> None:
    queries, weights, keys, needed, scores, key_ring, key_tile, ring, query_tiles, staging = refs
    (batch, down, across), (columns, width) = needed.shape, key_tile.shape
    heads = weights.shape[1]

    def over_tiles(run: Any) -> None:
        def run_item(item: Array, step: Array) -> Array:
            # Tiles of queries come last, which spreads the skipped ones evenly over the blocks.
            row, tile = blocks.split_index(item, down * across)
            j, i = blocks.split_index(tile, down)
            pl.when(needed[row, i, j] != 0)(
                partial(run, row, pl.ds(i * MMA_ROWS, MMA_ROWS), j, step)
            )
            return step + needed[row, i, j] * heads

        blocks.over_items(batch * down * across, run_item)

    def fetch(row: Array, rows: Any, j: Array, step: Array) -> None:
        plgpu.barrier_wait(key_ring.freed)
        plgpu.copy_gmem_to_smem(
            keys.at[row, pl.ds(j * columns, columns)], key_tile, key_ring.filled
        )

        @pl.loop(0, heads)
        def _(head: Array) -> None:
            source, slot = (
                queries.at[row, rows, pl.ds(head * width, width)],
                ring.acquire(step + head),
            )
            plgpu.copy_gmem_to_smem(source, query_tiles.at[slot], ring.filled.at[slot])

    def score(half: Array, row: Array, rows: Any, j: Array, step: Array) -> None:
        own = columns // 2
        own_keys = blocks.transposed(key_tile.at[pl.ds(half * own, own)])

        def add_head(head: Array, total: Array) -> Array:
            weight = blocks.load_vector(weights.at[row, head, rows], PER_ROW)
            dots = blocks.multiply((query_tiles.at[ring.wait(step + head)], own_keys))
            ring.release(step + head)
            return total + jnp.maximum(dots, 0) * blocks.along_rows(weight, own)

        plgpu.barrier_wait(key_ring.filled)
        total = lax.fori_loop(0, heads, add_head, blocks.filled((MMA_ROWS, own), 0))
        plgpu.barrier_arrive(key_ring.freed)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        target = scores.at[row, rows, pl.ds(j * columns + half * own, own)]
        blocks.store_tile(total, staging.at[half], target)

    def fetcher(_: Array) -> None:
        over_tiles(fetch)
        key_ring.close()
        ring.close()

    def scorer(half: Array) -> None:
        key_ring.open()
        ring.open()
        over_tiles(partial(score, half))
        plgpu.wait_smem_to_gmem(0)

    blocks.play(Role(scorer, registers=232, warpgroups=2), Role(fetcher, registers=40))
