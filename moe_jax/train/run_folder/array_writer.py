"""Writes an Orbax item's arrays with checksums, holding only a part of them on the host.

Each chunk ends in a CRC-32C, by the Zarr 3 codec of that name. TensorStore checks it at every
read, so it holds on any mesh and for any reader. Its index of the chunks has its own checksums.
"""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
CHUNK_BYTES = 2**24
"""A chunk is read whole to be checked, even by a host that needs a part of it."""
BATCH_BYTES = 2**30
"""A host fetches arrays until it holds this much, and then writes them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """`stack[index]`, or all of it. Only the host slices it: a device may have no room for that."""

    stack: jax.Array
    index: int | None


def checksummed_handler() -> ocp.PyTreeCheckpointHandler:
    """Saves a tree of `Layer`s, which Orbax restores as it does any arrays."""
    # Orbax warns of a registry that has no handler for plain arrays.
    handlers = (Layer, _LayerHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=registry)


_Planned = tuple[Layer, ocp.type_handlers.ParamInfo]


class _LayerHandler(ocp.type_handlers.NumpyHandler):
    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        async def write() -> None:
            for batch in _batches(list(zip(values, infos, strict=True))):
                await _write_batch(batch)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]  # Awaits the folder.

    def memory_size(self, values: Any) -> list[tuple[int, int]]:
        """For Orbax's log."""
        sizes = [x.stack.nbytes // (1 if x.index is None else len(x.stack)) for x in values]
        return [(size, size) for size in sizes]


def _batches(planned: list[_Planned]) -> Iterator[list[list[_Planned]]]:
    """Lists of stacks, each with all its layers."""
    stacks: dict[int, list[_Planned]] = {}
    for layer, info in planned:
        stacks.setdefault(id(layer.stack), []).append((layer, info))
    batch, size = [], 0
    for layers in stacks.values():
        batch.append(layers)
        size += sum(shard.data.nbytes for shard in layers[0][0].stack.addressable_shards)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


async def _write_batch(batch: list[list[_Planned]]) -> None:
    transaction = ts.Transaction(atomic=True)
    shards = [_own_shards(layers[0][0].stack, turn) for turn, layers in enumerate(batch)]
    await asyncio.gather(
        *(
            _write(layer, info, own, transaction)
            for layers, own in zip(batch, shards, strict=True)
            for layer, info in layers
        )
    )
    await transaction.commit_async()


def _own_shards(array: jax.Array, turn: int) -> list[tuple[Any, jax.Array]]:
    """Those that this host writes, on their way to it. Replicas take turns."""
    replicas = array.sharding.num_devices * array.addressable_data(0).size // array.size
    own: list[tuple[Any, jax.Array]] = []
    for shard in array.addressable_shards:
        if shard.replica_id == turn % replicas:
            # An array keeps its copy on the host for as long as it lives, so this is a new one.
            data = shard.data
            data = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
            data.copy_to_host_async()
            own.append((shard.index, data))
    return own


async def _write(
    layer: Layer, info: Any, shards: Sequence[tuple[Any, jax.Array]], transaction: ts.Transaction
) -> None:
    stack, stacked = layer.stack, layer.index is not None
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=stack.shape[stacked:],
        local_shape=stack.sharding.shard_shape(stack.shape)[stacked:],
        dtype=stack.dtype,
        process_index=jax.process_index(),
        arg=ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES),
    )
    spec["metadata"] |= {"codecs": CODECS, "data_type": stack.dtype.name}
    spec["store_data_equal_to_fill_value"] = True  # A missing chunk is damage, not zeros.
    # Each host has a store of its own. Orbax merges them, and one describes the array.
    mode: Any = {"assume_metadata": True} if jax.process_index() else {"create": True}
    store = await ts.open(spec, open=True, context=info.ts_context, transaction=transaction, **mode)
    for index, data in shards:
        values = np.asarray(data)[layer.index if stacked else ...]
        await store[index[stacked:]].write(values, can_reference_source_data_indefinitely=True)
