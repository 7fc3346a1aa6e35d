"""Reads one of the decoder's arrays onto its devices, a layer at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding, SingleDeviceSharding

from moe_jax.errors import require, require_ids
from moe_jax.hf.quantized import Tensor
from moe_jax.hf.sources import Source
from moe_jax.models.names import Named
from moe_jax.routing import RouterConfig


def read_array(
    leaf: Named,
    sources: list[Source],
    sharding: Sharding,
    tensors: dict[str, Tensor],
    router: RouterConfig | None,
) -> jax.Array:
    dtype = leaf.leaf.dtype

    def read_tensor(name: str) -> np.ndarray:
        tensor = tensors[name].read()
        if np.issubdtype(dtype, np.integer) and router:
            require_ids(f"tensor {name}", tensor, router.total_experts)
        else:
            require(tensor.dtype.kind not in "iu", f"tensor {name} holds integers")
        return tensor

    read_layer = partial(_read_layer, leaf.shape, dtype, leaf.of_layer(sharding), read_tensor)
    if not leaf.stacked:
        return read_layer(sources[0]).block_until_ready()
    # As integers, which a CPU updates in place where it would copy all of a bfloat16 stack.
    bits = jnp.dtype(f"uint{8 * dtype.itemsize}")
    placed = None if isinstance(sharding, SingleDeviceSharding) else sharding
    stack = jnp.zeros(leaf.leaf.shape, bits, device=placed)
    for layer, source in enumerate(sources):
        stack = _store(stack, read_layer(source, bits), layer).block_until_ready()
    return jax.device_put(_reinterpret(stack, dtype), placed).block_until_ready()


@partial(jax.jit, donate_argnums=0)
def _store(stack: jax.Array, array: jax.Array, layer: int) -> jax.Array:
    return lax.dynamic_update_index_in_dim(stack, array, layer, 0)


@partial(jax.jit, static_argnums=1, donate_argnums=0)
def _reinterpret(bits: jax.Array, dtype: Any) -> jax.Array:
    return bits.view(dtype)


def _read_layer(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding,
    read_tensor: Any,
    source: Source,
    view: Any = None,
) -> jax.Array:
    """Reads each tensor at most once, and none of the experts that only other hosts hold."""

    def ranges(index: Any) -> tuple[range, ...]:
        return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))

    indices = set(map(ranges, sharding.addressable_devices_indices_map(shape).values()))
    blocks = {index: np.empty(tuple(map(len, index)), dtype) for index in indices}
    for expert, name in enumerate(source.tensors(shape)):
        places = list(blocks.items())
        if source.is_per_expert:
            places = [(i[1:], block[i[0].index(expert)]) for i, block in places if expert in i[0]]
        if places:
            tensor = source.orient(read_tensor(name), shape)
            for index, place in places:
                place[...] = tensor[tuple(slice(part.start, part.stop) for part in index)]

    blocks = {index: block.view(view or dtype) for index, block in blocks.items()}
    if isinstance(sharding, SingleDeviceSharding):
        # Not committed to its device, so that it can later be used on a mesh.
        return jax.device_put(*blocks.values())
    return jax.make_array_from_callback(shape, sharding, lambda index: blocks[ranges(index)])
