"""The sizes for which generation is compiled, and their reuse for other lengths."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from moe_jax.kernels.common import ceil_div, round_up
from moe_jax.kernels.devices import device_class
from moe_jax.models.decoder import Decoder
from moe_jax.models.sampling import next_power_of_two
from moe_jax.sharding import Layout
from moe_jax.sharding.decoding import free_bytes
from moe_jax.sharding.mesh import without

# Each pair is for a CPU, and for an accelerator.
MOST_ROWS = 64, 256
"""In a lane, by default."""
PREFILL_TOKENS = 512, 8192
"""That short prompts fill together."""
SHORTEST, SMALLEST_CACHE = 16, 256
"""Fewer tokens cost about as much as these."""
LENGTH_SPREAD = 8
"""Prompts whose lengths differ by more than this factor are not read in one shape."""
LONG_ANSWER = 64
"""From this many new tokens on, narrower batches for the last rows repay their compilation."""
NARROWEST = 2


class Reader(NamedTuple):
    """Prompts of more than `above` tokens are read `rows` at a time in each lane, by chunks."""

    above: int
    rows: int
    chunk: int


class Shapes(NamedTuple):
    lanes: int
    rows: int
    """In each lane."""
    capacity: int
    readers: tuple[Reader, ...]
    """For the longest prompts first."""
    narrower: tuple[int, ...]
    """The numbers of rows to which a lane shrinks in turn, once nothing waits."""


_chosen: dict[Any, list[tuple[np.ndarray, Shapes]]] = collections.defaultdict(list)
"""Earlier calls' sizes and shapes. Any fixed rounding has edges, across which it would compile."""


def choose_shapes(
    model: Decoder,
    layout: Layout,
    lengths: Int[np.ndarray, " distinct_prompts"],
    limits: Int[np.ndarray, " requests"],
    batch_size: int | None,
    prefill_chunk: int,
) -> Shapes:
    """Those of the first call that had as many rows, and lengths within a factor of two."""
    lanes = layout.size(without(layout.batch, layout.outer))
    each = ceil_div(len(limits), lanes)
    most = max(batch_size // lanes, 1) if batch_size else MOST_ROWS[device_class() != "cpu"]
    rows = min(next_power_of_two(each), round_up(each, 16), most)
    lengths, new = np.sort(lengths).clip(min=SHORTEST), max(int(limits.max()), SHORTEST)
    sizes, needed = np.array([lengths[-1], lengths.mean(), len(lengths), new]), lengths[-1] + new

    earlier = _chosen[model.config, model.dtype, layout, rows, batch_size is None, prefill_chunk]
    for before, shapes in earlier:
        if needed <= shapes.capacity and np.all((sizes <= 2 * before) & (before <= 2 * sizes)):
            return shapes

    free, capacity = free_bytes(layout), _rounded(max(2 * int(needed), SMALLEST_CACHE))
    read_at_once = rows
    if rows * _row_bytes(model, capacity) > free / 4:  # Then memory matters more than compiling.
        capacity = round_up(int(needed), 64)
        while batch_size is None and rows > 1 and rows * _row_bytes(model, capacity) > free / 2:
            rows = next_power_of_two(rows) // 2
        read_at_once = ceil_div(rows, 4)
    readers = tuple(_readers(lengths, lanes, read_at_once, prefill_chunk))
    narrower = (1 << i for i in reversed(range((rows - 1).bit_length())))
    narrower = (count for count in narrower if count >= NARROWEST and new >= LONG_ANSWER)
    earlier.append((sizes, shapes := Shapes(lanes, rows, capacity, readers, tuple(narrower))))
    return shapes


def _readers(lengths: np.ndarray, lanes: int, most: int, largest_chunk: int) -> Iterator[Reader]:
    while lengths.size:
        above = int(lengths[-1]) // LENGTH_SPREAD
        own, lengths = lengths[lengths > above], lengths[lengths <= above]
        chunk = min(next_power_of_two(np.ceil(own.mean())), largest_chunk)
        filling = max(PREFILL_TOKENS[device_class() != "cpu"] // chunk, 1)
        rows = min(next_power_of_two(ceil_div(len(own), lanes)), filling, most)
        yield Reader(above if lengths.size else 0, rows, chunk)


def _rounded(count: int) -> int:
    """Up by at most a quarter, to a size that JAX's persistent cache may have a program for."""
    return round_up(count, next_power_of_two(count) // 8)


def _row_bytes(model: Decoder, capacity: int) -> int:
    cache = jax.eval_shape(lambda: model.layers.init_cache(1, capacity, model.dtype))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
