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


def load_pretrained(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
    remat: bool = True,
    config: ModelConfig | None = None,
) -> Decoder:
    """A decoder in evaluation mode, from a folder or a hub id.

    Args:
        param_dtype: None is `dtype`. Expert biases and other small state stay float32.
        config: replaces `pretrained_config(source)`, for instance to add a balance loss.
    """
    family, own_config, tensors = _open(source)
    config = config or own_config
    options: dict[str, Any] = {"implementation": implementation, "remat": remat, "dtype": dtype}
    options["param_dtype"] = dtype if param_dtype is None else param_dtype
    graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(config, **options, rngs=nnx.Rngs(0))))

    def sources_of(leaf: Named) -> list[Source]:
        return [first_present(family.sources(name), leaf.shape, tensors) for name in leaf.names]

    plan = [(leaf, sources_of(leaf)) for leaf in named_leaves(state, config)]
    if config.tie_embeddings:
        _drop_tied_head(family, tensors)
    _check_tensors(source, plan, tensors)
    arrays = [_read(leaf, sources, tensors, config) for leaf, sources in plan]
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
    leaf: Named, sources: list[Source], tensors: dict[str, Tensor], config: ModelConfig
) -> jax.Array:
    array = np.empty((len(sources), *leaf.shape), leaf.leaf.dtype)
    for layer, source in zip(array, sources, strict=True):
        for index, name in enumerate(source.tensors(leaf.shape)):
            tensor = tensors[name].read()
            if np.issubdtype(array.dtype, np.integer):
                require_ids(f"tensor {name}", tensor, config.router.total_experts)
            else:
                require(tensor.dtype.kind not in "iu", f"tensor {name} holds integers")
            source.fill(layer, index, tensor)
    # Waiting frees this host copy before the next is made.
    return jax.device_put(array if leaf.stacked else array[0]).block_until_ready()
