"""`save_pretrained`: a checkpoint that transformers reads, written a shard at a time."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.errors import require, require_local
from moe_jax.hf import training
from moe_jax.hf.adapters.stored import ADAPTED
from moe_jax.hf.derived import is_implied
from moe_jax.hf.families import family_of
from moe_jax.hf.families.common import Family
from moe_jax.hf.fit import fitting_settings
from moe_jax.hf.multimodal import WHOLE, text_settings, whole_settings
from moe_jax.hf.origin import TOKENIZER_FILES, Origin, read_files
from moe_jax.hf.sources import Source, first_present
from moe_jax.hf.tensors import DTYPES, copy_finite
from moe_jax.hf.writing import appearing_whole, on_host, require_free, write_files, write_shards
from moe_jax.layers.lora import slots_of
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import named_weights, require_library_layers

FLOAT32_STATE = ("router.bias", ".sink", "phase_bias", "_connection.", ".collapse.", ".decay.")
"""Never narrowed on request: nearby expert biases would merge."""


def save_pretrained(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    shard_bytes: int = 10**9,
) -> None:
    """Writes a `Decoder` as a Hugging Face checkpoint, with any LoRA adapters merged.

    The folder appears whole, with config.json, the tokenizer and safetensors in the family's own
    names and shapes: our [in, out] matrices become torch's [out, in]. With several processes, all
    call this.

    Args:
        dtype: None keeps the loaded checkpoint's if that loses nothing, and else the model's.
        tokenizer: a folder or a hub id. None is the loaded checkpoint's, with its chat template.
        overwrite: replace a checkpoint that is already there.
        shard_bytes: the size of a file, and so about the most that the host holds at once.
    """
    require_local(folder)
    require_library_layers(model, "export")
    folder, origin = Path(folder).expanduser().resolve(), model.origin or Origin({}, {})
    require_free(folder, overwrite, origin.other_files)
    require(dtype is None or jnp.issubdtype(dtype, jnp.floating), f"dtype {dtype} is no float")
    settings = fitting_settings(model.config, origin.settings)
    if WHOLE in settings and family_of(settings) is not family_of(text_settings(settings[WHOLE])):
        logging.getLogger(__name__).warning(
            "A %s checkpoint cannot hold this %s model, so the export has the text model alone",
            settings.pop(WHOLE).get("model_type"),
            settings["model_type"],
        )
        origin = Origin(settings, origin.files)
    files = origin.files if tokenizer is None else read_files(tokenizer, TOKENIZER_FILES)
    require(tokenizer is None or files, f"{tokenizer} holds no tokenizer")

    arrays = _arrays(model, family_of(settings), origin)
    arrays = [x for x in arrays if not is_implied(x.source, x.whole, model.config, files)]
    dtypes = _dtypes(arrays, origin, dtype)
    floats = (array for array in arrays if "hash_table" not in array.name)
    usual = np.dtype(dtypes[max(floats, key=lambda array: array.whole.size).name])
    settings = _as_saved(settings, model.config, usual.name, has_drafts=bool(origin.unused))

    tensors = _tensors(arrays, dtypes)
    if jax.process_index():  # The others only hand over their parts.
        for _ in tensors:
            pass
        return
    with appearing_whole(folder) as draft:
        write_shards(draft, itertools.chain(tensors, _unused(origin, usual)), shard_bytes)
        (draft / "config.json").write_text(json.dumps(whole_settings(settings), indent=2) + "\n")
        write_files(draft, {**origin.other_files, **files})


def _as_saved(
    settings: dict[str, Any], config: ModelConfig, dtype: str, has_drafts: bool
) -> dict[str, Any]:
    """config.json promises only what the folder holds."""
    stale: tuple[str, ...] = "quantization_config", "expert_dtype", "auto_map", training.KEY
    stale += (ADAPTED,)
    if not has_drafts:
        stale += ("dspark_",)
        settings |= dict.fromkeys({"num_nextn_predict_layers"} & {*settings}, int(config.mtp))
    saved = {key: value for key, value in settings.items() if not key.startswith(stale)}
    if recorded := training.training_settings(config, settings):
        saved[training.KEY] = recorded
    return saved | {"dtype": dtype, "torch_dtype": dtype}


class _Array(NamedTuple):
    """One layer's array, still on its devices."""

    name: str
    source: Source
    shape: tuple[int, ...]
    whole: jax.Array
    layer: int | None
    adapter: Any

    def value(self) -> jax.Array:
        return _layer_of(self.whole, self.adapter, self.layer)

    @property
    def is_plain(self) -> bool:
        """Neither quantised nor adapted."""
        return isinstance(self.whole, jax.Array) and self.adapter is None

    def on_host(self) -> np.ndarray:
        if self.is_plain and [x.platform for x in self.whole.devices()] == ["cpu"]:
            return np.asarray(self.whole)[... if self.layer is None else self.layer]  # No copy.
        return on_host(self.value())


@jax.jit
def _layer_of(whole: jax.Array, adapter: Any, layer: Any) -> jax.Array:
    if layer is not None:
        whole, adapter = jax.tree.map(lambda stack: stack[layer], (whole, adapter))
    return whole[...] if adapter is None else adapter.merged(whole[...])


def _arrays(model: Decoder, family: Family, origin: Origin) -> list[_Array]:
    spellings = family.sources(model.config, origin.prefix)
    arrays = [
        _Array(
            name,
            first_present(spellings(name), leaf.shape, origin.dtypes),
            leaf.shape,
            leaf.leaf,
            layer if leaf.stacked else None,
            slot.adapter,
        )
        for leaf, slot in zip(named_weights(model, model.config), slots_of(model), strict=True)
        for layer, name in enumerate(leaf.names)
    ]
    head = first_present(spellings("head"), (), origin.dtypes)
    if model.head is None and (head.name in origin.dtypes or not family.servers_tie_head):
        embedding = next(array for array in arrays if array.name == "embedding")
        arrays.append(embedding._replace(name="head", source=head))
    return sorted(arrays, key=lambda array: array.source.name)  # The parts of a tensor meet.


def _dtypes(arrays: list[_Array], origin: Origin, wanted: DTypeLike | None) -> dict[str, Any]:
    def own(array: _Array) -> Any:
        if not jnp.issubdtype(array.whole.dtype, jnp.floating):
            return np.int64
        return np.float32 if any(part in array.name for part in FLOAT32_STATE) else wanted or usual

    def stored(array: _Array) -> Any:
        if array.name == "head" and array.whole is embedding.whole:  # A tied copy is the same.
            array = embedding
        name = origin.dtypes.get(next(iter(array.source.tensors(array.shape))))
        return DTYPES[name] if name else own(array)

    def survives(array: _Array) -> bool:
        narrow = stored(array)
        if not jnp.issubdtype(narrow, jnp.floating) or np.dtype(narrow).itemsize >= 4:
            return True
        if array.is_plain and array.whole.dtype == narrow:
            return True
        value = array.value()
        return bool(jnp.array_equal(value.astype(narrow).astype(value.dtype), value))

    has_adapters = any(array.adapter for array in arrays)
    embedding = next(array for array in arrays if array.name == "embedding")
    usual = np.float32 if has_adapters else embedding.whole.dtype
    choose = stored if wanted is None and all(map(survives, arrays)) else own
    return {array.name: choose(array) for array in arrays}


def _tensors(arrays: list[_Array], dtypes: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    unfinished: dict[str, tuple[np.ndarray, int]] = {}  # With the number of parts that they lack.
    for array in arrays:
        value, source, copies, finished = array.on_host(), array.source, [], []
        for expert, (name, shape) in enumerate(source.tensors(array.shape).items()):
            if name not in unfinished:
                unfinished[name] = np.empty(shape, dtypes[array.name]), len(source.part.sizes)
            tensor, lacking = unfinished.pop(name)
            values = value[expert] if source.is_per_expert else value
            place = source.view(tensor, array.shape)
            copies.append((name, values.reshape(place.shape), place))
            if lacking > 1:
                unfinished[name] = tensor, lacking - 1
            else:
                finished.append((name, tensor))
        with ThreadPoolExecutor(os.cpu_count()) as threads:  # Each transposes an expert.
            list(threads.map(lambda copy: copy_finite(*copy), copies))
        yield from finished
    require(not unfinished, f"the model has only a part of the tensors {', '.join(unfinished)}")


def _unused(origin: Origin, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    """As they were stored; but if they were quantised, in `dtype`, as the model's own are."""
    for name, tensor in origin.unused.items():
        if tensor.dtype:
            yield name, tensor.read()
        else:
            copy_finite(name, tensor.read(), plain := np.empty(tensor.shape, dtype))
            yield name, plain
