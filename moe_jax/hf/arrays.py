"""Reads one of the decoder's arrays onto its devices, a layer at a time."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding

from moe_jax.errors import require, require_ids
from moe_jax.hf.quantized import NGRAM_TABLE, Tensor
from moe_jax.hf.sources import Source
from moe_jax.hf.tensors import copy_finite
from moe_jax.kernels.in_place import as_bits
from moe_jax.kernels.quantized import is_quantized, quantize_matrix
from moe_jax.layers.lora import merged
from moe_jax.models.names import Named
from moe_jax.routing import RouterConfig

TABLE_ROWS = 2**18
"""Of an n-gram table, read at a time."""

Blocks = dict[tuple[range, ...], np.ndarray]
"""The parts of a layer's array that this host's devices hold."""


def read_array(
    leaf: Named,
    sources: list[Source],
    sharding: Any,
    tensors: dict[str, Tensor],
    router: RouterConfig | None,
    factors: tuple[np.ndarray, np.ndarray] | None = None,
) -> Any:
    """An array, or a quantised matrix, whose `sharding` then has one for each of its arrays.

    The product of `factors`, which have a first axis over layers, is added before any rounding.
    """
    dtype = leaf.leaf.dtype

    def read_tensor(name: str, *rows: int) -> np.ndarray:
        tensor = (tensors[name].rows(*rows) if rows else tensors[name]).read()
        if np.issubdtype(dtype, np.integer) and router:
            stop = len(tensor) if sources[0].derive else router.total_experts
            require_ids(f"tensor {name}", tensor, stop)
        else:
            require(tensor.dtype.kind not in "iub", f"tensor {name} holds integers")
        return tensor

    own = jax.tree.map(leaf.of_layer, sharding)
    place = own.codes if is_quantized(own) else own
    read_blocks = partial(_read_blocks, leaf.shape, dtype, place, read_tensor)

    def on_devices(blocks: Blocks, layer: int) -> Any:
        values = _from_blocks(leaf.shape, place, blocks)
        if factors:
            values = _merged(values, *(x[layer] for x in factors)).astype(dtype)
        if is_quantized(own):
            values = quantize_matrix(values, own.bits)
        return jax.tree.map(_placed, values, own)

    if not leaf.stacked:
        return jax.block_until_ready(on_devices(read_blocks(sources[0]), 0))
    with ThreadPoolExecutor(1) as reader:  # It reads a layer while the one before is stored.
        ahead = reader.submit(read_blocks, sources[0])
        stack = jax.tree.map(
            lambda x, whole: jnp.zeros(x.shape, x.dtype, device=_on_mesh(whole)),
            leaf.leaf,
            sharding,
        )
        for layer in range(len(sources)):
            blocks = ahead.result()
            if sources[layer + 1 :]:
                ahead = reader.submit(read_blocks, sources[layer + 1])
            stack = jax.tree.map(partial(_store, layer=layer), stack, on_devices(blocks, layer))
            jax.block_until_ready(stack)
    return jax.tree.map(_placed, stack, sharding)


_merged = jax.jit(merged)


def _on_mesh(sharding: Sharding) -> NamedSharding | None:
    return sharding if isinstance(sharding, NamedSharding) else None


def _placed(array: jax.Array, sharding: Sharding) -> jax.Array:
    return jax.device_put(array, _on_mesh(sharding))


@partial(jax.jit, donate_argnums=0)
def _store(stack: jax.Array, array: jax.Array, layer: int) -> jax.Array:
    dtype = stack.dtype
    stack, array = as_bits(stack, dtype), as_bits(array, dtype)
    return lax.dynamic_update_index_in_dim(stack, array, layer, 0).view(dtype)


def _ranges(shape: tuple[int, ...], index: Any) -> tuple[range, ...]:
    return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))


def _read_blocks(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding,
    read_tensor: Any,
    source: Source,
) -> Blocks:
    """Reads each tensor at most once, and none of the experts that only other hosts hold."""
    indices = {_ranges(shape, x) for x in sharding.addressable_devices_indices_map(shape).values()}
    blocks = {index: np.empty(tuple(map(len, index)), dtype) for index in indices}
    for expert, name in enumerate(source.tensors(shape)):
        places = list(blocks.items())
        if source.is_per_expert:
            places = [(i[1:], block[i[0].index(expert)]) for i, block in places if expert in i[0]]
        if name.endswith(NGRAM_TABLE):  # No host could hold it whole. Only its columns are split.
            for start in range(0, shape[0], TABLE_ROWS):
                rows = read_tensor(name, start, stop := start + TABLE_ROWS)
                for (_, own), place in places:
                    copy_finite(name, rows[:, own.start : own.stop], place[start:stop])
        elif places:
            tensor = source.view(read_tensor(name), shape).reshape(shape[source.is_per_expert :])
            for index, place in places:
                copy_finite(name, tensor[tuple(slice(x.start, x.stop) for x in index)], place)
    return blocks


def _from_blocks(shape: tuple[int, ...], sharding: Sharding, blocks: Blocks) -> jax.Array:
    if not isinstance(sharding, NamedSharding):
        # Not committed to its device, so that it can later be used on a mesh.
        return jax.device_put(*blocks.values())
    return jax.make_array_from_callback(
        shape, sharding, lambda index: blocks[_ranges(shape, index)]
    )
