"""`save_pretrained`: a checkpoint that transformers reads, written a shard at a time."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from safetensors import SafetensorError
from safetensors.numpy import save_file

from moe_jax.errors import require
from moe_jax.hf.families import FAMILIES
from moe_jax.hf.families.common import Family
from moe_jax.hf.fit import fitting_settings
from moe_jax.hf.origin import TOKENIZER_FILES, Origin, read_files
from moe_jax.hf.sources import Source, first_present
from moe_jax.hf.tensors import DTYPES
from moe_jax.models.decoder import Decoder
from moe_jax.models.names import named_leaves

INDEX = "model.safetensors.index.json"
FLOAT32_STATE = ("router.bias", ".sink", "phase_bias", "_connection.", ".collapse.")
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
    """Writes config, weights with any adapters merged, and tokenizer. The folder appears whole.

    Args:
        dtype: None keeps the loaded checkpoint's if that loses nothing, and else the model's.
        tokenizer: a folder or a hub id. None is the loaded checkpoint's, with its chat template.
        overwrite: replace a checkpoint that is already there.
    """
    folder, origin = Path(folder).expanduser().resolve(), model.origin or Origin({}, {})
    require_free(folder, overwrite)
    require(dtype is None or jnp.issubdtype(dtype, jnp.floating), f"dtype {dtype} is no float")
    settings = fitting_settings(model.config, origin.settings)
    files = origin.files if tokenizer is None else read_files(tokenizer, TOKENIZER_FILES)
    require(tokenizer is None or files, f"{tokenizer} holds no tokenizer")

    family = FAMILIES[settings["model_type"]]
    arrays = _arrays(model, family, origin)
    dtypes = _dtypes(arrays, origin, dtype)
    for stale in ("quantization_config", "expert_dtype", "auto_map"):
        settings.pop(stale, None)
    settings["dtype"] = settings["torch_dtype"] = np.dtype(dtypes["embedding"]).name
    settings |= dict.fromkeys({"num_nextn_predict_layers"} & {*settings}, int(model.config.mtp))

    tensors = _tensors(arrays, dtypes)
    if jax.process_index():  # The others only hand over their parts.
        for _ in tensors:
            pass
        return
    with _appearing_whole(folder) as draft:
        _write_shards(draft, tensors, shard_bytes)
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        for name, content in files.items():
            (draft / name).write_bytes(content)


def require_free(folder: Path, overwrite: bool) -> None:
    held = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    require(overwrite or not held, f"{folder} is not empty; choose another folder, or overwrite")
    for name in held:
        require(
            name in ("config.json", INDEX, *TOKENIZER_FILES) or name.endswith(".safetensors"),
            f"{folder / name} is no part of a checkpoint, and overwriting would remove it",
        )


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


@jax.jit
def _layer_of(whole: jax.Array, adapter: Any, layer: Any) -> jax.Array:
    if layer is not None:
        whole, adapter = jax.tree.map(lambda stack: stack[layer], (whole, adapter))
    return whole if adapter is None else adapter.merged(whole)


def _arrays(model: Decoder, family: Family, origin: Origin) -> list[_Array]:
    adapters = {
        id(getattr(module, matrix).get_raw_value()): adapter
        for _, module in nnx.iter_modules(model)
        for matrix, slot in [
            ("kernel", "adapter"),
            *((m, f"{m}_adapter") for m in ("gate", "up", "down")),
        ]
        if (adapter := getattr(module, slot, None))
    }
    arrays = [
        _Array(
            name,
            first_present(family.sources(name), leaf.shape, origin.dtypes),
            leaf.shape,
            leaf.leaf,
            layer if leaf.stacked else None,
            adapters.get(id(leaf.leaf)),
        )
        for leaf in named_leaves(nnx.state(model, nnx.Not(nnx.LoRAParam)), model.config)
        for layer, name in enumerate(leaf.names)
    ]
    head = first_present(family.sources("head"), (), origin.dtypes)
    if model.head is None and head.name in origin.dtypes:  # Stored twice, though tied.
        embedding = next(array for array in arrays if array.name == "embedding")
        arrays.append(embedding._replace(name="head", source=head))
    return sorted(arrays, key=lambda array: array.source.name)  # Halves of a tensor meet.


def _dtypes(arrays: list[_Array], origin: Origin, wanted: DTypeLike | None) -> dict[str, Any]:
    def own(array: _Array) -> Any:
        if not jnp.issubdtype(array.whole.dtype, jnp.floating):
            return np.int64
        return np.float32 if any(part in array.name for part in FLOAT32_STATE) else wanted or usual

    def stored(array: _Array) -> Any:
        name = origin.dtypes.get(next(iter(array.source.tensors(array.shape))))
        return DTYPES[name] if name else own(array)

    def survives(array: _Array) -> bool:
        narrow = stored(array)
        if not jnp.issubdtype(narrow, jnp.floating) or np.dtype(narrow).itemsize >= 4:
            return True
        value = array.value()
        return bool(jnp.array_equal(value.astype(narrow).astype(value.dtype), value))

    has_adapters = any(array.adapter for array in arrays)
    usual = (
        np.float32 if has_adapters else next(a.whole.dtype for a in arrays if a.name == "embedding")
    )
    choose = stored if wanted is None and all(map(survives, arrays)) else own
    return {array.name: choose(array) for array in arrays}


def _tensors(arrays: list[_Array], dtypes: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    halves: dict[str, np.ndarray] = {}
    for array in arrays:
        value, source = array.value(), array.source
        on_host = np.asarray(
            value
            if value.is_fully_addressable
            else multihost_utils.process_allgather(value, tiled=True)
        )
        for expert, (name, shape) in enumerate(source.tensors(array.shape).items()):
            is_finished = not source.is_half or name in halves
            tensor = halves.pop(name) if name in halves else np.empty(shape, dtypes[array.name])
            source.orient(tensor, array.shape)[...] = (
                on_host[expert] if source.is_per_expert else on_host
            )
            if is_finished:
                yield name, tensor
            else:
                halves[name] = tensor


def _write_shards(folder: Path, tensors: Iterator[tuple[str, np.ndarray]], limit: int) -> None:
    shard: dict[str, np.ndarray] = {}
    written: list[dict[str, int]] = []

    def flush() -> None:
        try:
            save_file(shard, folder / str(len(written)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"the weights could not be written: {error}") from error
        written.append({name: tensor.nbytes for name, tensor in shard.items()})
        shard.clear()

    held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            flush()
            held = 0
        shard[name], held = tensor, held + tensor.nbytes
    flush()

    count = len(written)
    weight_map: dict[str, str] = {}
    for i, sizes in enumerate(written):
        file = f"model-{i + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
        (folder / str(i)).rename(folder / file)
        weight_map |= dict.fromkeys(sizes, file)
    if count > 1:
        metadata = {"total_size": sum(sum(sizes.values()) for sizes in written)}
        (folder / INDEX).write_text(
            json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
        )


@contextlib.contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """A hidden sibling that takes the folder's name once its files are on disk."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    replaced = draft.with_suffix(".replaced")
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors leaves its files private.
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
    except BaseException:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)
