"""Where the weights lie while a model generates, so that none travels for each token."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from moe_jax._compat import is_tracing
from moe_jax.errors import InputError
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import place, without
from moe_jax.sharding.params import weight_specs

COPY_SHARE = 0.5
"""Of a device's free memory, what copies of weights may take. The cache needs the rest."""
TRACED_SHARE = 0.25
"""Of a device's memory, what counts as free under `jit`, in a program that has yet to run."""


def for_generation(model: Any, layout: Layout, dtypes: Any, can_split: bool) -> tuple[Any, Layout]:
    """The model, with a copy of each weight that has to move, and the layout that it then has.

    Args:
        dtypes: of each array's copy.
        can_split: whether the layers allow tensor parallelism.
    """
    (weights, structure), dtypes = jax.tree.flatten(model), jax.tree.leaves(dtypes)
    stored = jax.tree.leaves(weight_specs(model, layout))
    *faster, slowest = _layouts(layout, can_split)
    if layout.mesh.manual_axes:  # The caller's own shard_map has placed the weights.
        return model, slowest

    def moves(option: Layout) -> dict[int, tuple[jax.P, Any]]:
        specs = enumerate(jax.tree.leaves(weight_specs(model, option)))
        return {i: (spec, dtypes[i]) for i, spec in specs if spec != stored[i]}

    def fits(option: Layout) -> bool:
        try:
            forms = moves(option)
        except InputError:  # Its tensor axes do not divide the heads, or some width.
            return False
        size = sum(_own_bytes(weights[i], *form, layout) for i, form in forms.items())
        return size <= COPY_SHARE * free_bytes(layout)

    chosen = next(filter(fits, faster), slowest)
    if faster and chosen is slowest:
        warnings.warn(
            "no copy of the weights fits beside them, so they are gathered for each token: "
            "for speed, free some memory, or split the model over expert or tensor",
            stacklevel=2,
        )
    for i, form in moves(chosen).items():  # One at a time, since a move needs memory of its own.
        weights[i] = _copy(weights[i], *form, layout.mesh)
    return jax.tree.unflatten(structure, weights), chosen


def _layouts(layout: Layout, can_split: bool) -> Iterator[Layout]:
    """The fastest first. The last keeps `fsdp` as it is, and needs no memory for it."""
    slowest = layout.for_decoding()
    can_split &= not layout.invariant

    def split_over(axes: tuple[str, ...]) -> Layout:
        batch = without(slowest.batch, axes)
        return slowest.replace(batch=batch, tensor=axes, stored_tensor=axes, shares_tokens=True)

    kept = layout.tensor if can_split else ()
    if layout.fsdp or layout.pipeline or kept != layout.stored_tensor:
        yield split_over(kept).replace(fsdp=(), pipeline=())
    if can_split and (more := without(layout.fsdp + layout.pipeline, layout.expert, kept)):
        yield split_over(kept + more).replace(fsdp=(), pipeline=())
    yield split_over(kept) if kept else slowest


def free_bytes(layout: Layout) -> int:
    """Of the fullest device. Hosts agree on it, since they must run the same programs."""
    devices = jax.local_devices()[: layout.mesh.size or 1]

    def free(device: Any) -> int:
        if "bytes_limit" in (stats := device.memory_stats() or {}):
            total, unused = stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]
        else:
            host = psutil.virtual_memory()
            total, unused = host.total // len(devices), host.available // len(devices)
        return int(total * TRACED_SHARE) if is_tracing() else unused

    mebibytes = np.int32(min(map(free, devices)) >> 20)
    if layout.mesh.size > len(devices) and jax.process_count() > 1 and not is_tracing():
        mebibytes = multihost_utils.process_allgather(mebibytes).min()
    return int(mebibytes) << 20


def _own_bytes(x: Any, spec: jax.P, dtype: Any, layout: Layout) -> int:
    return math.prod(NamedSharding(layout.mesh, spec).shard_shape(x.shape)) * dtype.itemsize


@partial(jax.jit, static_argnums=(1, 2, 3))
def _copy(x: jax.Array, spec: jax.P, dtype: Any, mesh: Any) -> jax.Array:
    return place(x.astype(dtype), spec, mesh)
