"""`load_pretrained`: checks every tensor's name and shape, then reads them."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.errors import InputError, require, require_choice, require_ids
from moe_jax.hf.families import FAMILIES
from moe_jax.hf.families.common import Family
from moe_jax.hf.files import fetch, read_json
from moe_jax.hf.quantized import Tensor, pair_with_scales
from moe_jax.hf.sources import Source, first_present
from moe_jax.hf.tensors import list_tensors
from moe_jax.kernels.common import Implementation
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import Named, named_leaves
from moe_jax.sharding import Axes, weight_shardings


def load_pretrained(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
    axes: Axes | None = None,
    implementation: Implementation | None = None,
    remat: bool = True,
    config: ModelConfig | None = None,
) -> Decoder:
    """A decoder in evaluation mode, from a folder or a hub id.

    Under a mesh its weights arrive sharded, and a host keeps only its devices' parts.

    Args:
        param_dtype: None is `dtype`. Expert biases and other small state stay float32.
        config: replaces `pretrained_config(source)`, for instance to add a balance loss.
    """
    family, own_config, tensors = _open(source)
    config = config or own_config
    options: dict[str, Any] = {"implementation": implementation, "remat": remat, "axes": axes}
    options |= {"dtype": dtype, "param_dtype": dtype if param_dtype is None else param_dtype}
    graph, state = nnx.split(jax.eval_shape(lambda: Decoder(config, **options, rngs=nnx.Rngs(0))))

    def sources_of(leaf: Named) -> list[Source]:
        return [first_present(family.sources(name), leaf.shape, tensors) for name in leaf.names]

    plan = [(leaf, sources_of(leaf)) for leaf in named_leaves(state, config)]
    if config.tie_embeddings:
        _drop_tied_head(family, tensors)
    _check_tensors(source, plan, tensors)
    shardings = jax.tree.leaves(weight_shardings(state, axes))
    arrays = [
        _read(leaf, sources, sharding, tensors, config)
        for (leaf, sources), sharding in zip(plan, shardings, strict=True)
    ]
    model = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), arrays))
    model.eval()
    return model


def pretrained_config(source: str | os.PathLike[str]) -> ModelConfig:
    """The architecture of a checkpoint, with the losses that transformers would train it by."""
    return _open(source)[1]


def _open(source: str | os.PathLike[str]) -> tuple[Family, ModelConfig, dict[str, Tensor]]:
    path = fetch(source, "config.json") / "config.json"
    settings = read_json(path)
    try:  # Before the weights are downloaded.
        require_choice("model_type", settings.get("model_type"), FAMILIES)
        family = FAMILIES[settings["model_type"]]
        config = family.config(settings)
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing") from error
    except (InputError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error
    folder = fetch(source, "model*.safetensors", "model.safetensors.index.json")
    tensors = pair_with_scales(list_tensors(folder))
    return family, family.with_optional_parts(config, tensors), tensors


def _drop_tied_head(family: Family, tensors: dict[str, Tensor]) -> None:
    """Some checkpoints store a tied head as a second copy of the embedding."""
    head, embedding = (
        first_present(family.sources(name), (), tensors).name for name in ("head", "embedding")
    )
    if head in tensors and embedding in tensors:
        require(
            np.array_equal(tensors.pop(head).read(), tensors[embedding].read()),
            f"tie_word_embeddings is set, but tensor {head} differs from {embedding}",
        )


def _check_tensors(
    checkpoint: object, plan: list[tuple[Named, list[Source]]], tensors: dict[str, Tensor]
) -> None:
    expected = {
        name: shape
        for leaf, sources in plan
        for source in sources
        for name, shape in source.tensors(leaf.shape).items()
    }
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "unused": [name for name in tensors if name not in expected],
        "misshapen": [
            f"{name} is {tensors[name].shape}, expected {shape}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    lines = [
        f"\n  {len(names)} {fault}: {'; '.join(names[:8])}{'; ...' if names[8:] else ''}"
        for fault, names in faults.items()
        if names
    ]
    require(not lines, f"the tensors of {checkpoint} do not fit its config:{''.join(lines)}")


def _read(
    leaf: Named,
    sources: list[Source],
    sharding: jax.sharding.Sharding,
    tensors: dict[str, Tensor],
    config: ModelConfig,
) -> jax.Array:
    """Reads each tensor at most once, and none of the experts that only other hosts hold."""
    shape, dtype = leaf.leaf.shape, leaf.leaf.dtype

    def ranges(index: Any) -> tuple[range, ...]:
        return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))[
            leaf.stacked :
        ]

    indices = set(map(ranges, sharding.addressable_devices_indices_map(shape).values()))
    blocks = {index: np.empty((len(sources), *map(len, index)), dtype) for index in indices}
    for layer, source in enumerate(sources):
        for expert, name in enumerate(source.tensors(leaf.shape)):
            places = {index: block[layer] for index, block in blocks.items()}
            if source.is_per_expert:
                places = {i[1:]: x[i[0].index(expert)] for i, x in places.items() if expert in i[0]}
            if places:
                tensor = source.orient(_read_tensor(name, tensors, dtype, config), leaf.shape)
                for index, place in places.items():
                    place[...] = tensor[tuple(slice(part.start, part.stop) for part in index)]

    def block_at(index: Any) -> np.ndarray:
        return blocks[ranges(index)].reshape(sharding.shard_shape(shape))

    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        # Not committed to its device, so that it can later be used on a mesh.
        array = jax.device_put(block_at([slice(None)] * len(shape)))
    else:
        array = jax.make_array_from_callback(shape, sharding, block_at)
    return array.block_until_ready()  # Frees this host copy before the next is made.


def _read_tensor(
    name: str, tensors: dict[str, Tensor], dtype: Any, config: ModelConfig
) -> np.ndarray:
    tensor = tensors[name].read()
    if np.issubdtype(dtype, np.integer):
        require_ids(f"tensor {name}", tensor, config.router.total_experts)
    else:
        require(tensor.dtype.kind not in "iu", f"tensor {name} holds integers")
    return tensor
