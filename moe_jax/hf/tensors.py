"""A checkpoint's safetensors files, read one tensor at a time."""

import contextlib
import dataclasses
import glob
import json
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub as hub
import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from moe_jax.errors import InputError, require
from moe_jax.hf.files import Location, asking_the_hub, fetch, read_json, resolve_revision
from moe_jax.hf.transposing import copy_into

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    inode: int
    written: int
    """These two tell the file from a later one of its name."""
    mapped: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        row = math.prod(self.shape[1:]) * np.dtype(DTYPES[self.dtype]).itemsize
        shape = len(range(self.shape[0])[start:stop]), *self.shape[1:]
        return dataclasses.replace(self, offset=self.offset + start * row, shape=shape)

    def read(self) -> np.ndarray:
        # The library's NumPy loader cannot read 8-bit floats.
        dtype, size = DTYPES[self.dtype], math.prod(self.shape)
        if self.mapped is None:
            return np.fromfile(self.file, dtype, size, offset=self.offset).reshape(self.shape)
        with contextlib.suppress(FileNotFoundError):
            now = self.file.stat()
            require(
                now.st_ino != self.inode or now.st_mtime_ns == self.written,
                f"{self.file} was rewritten since it was loaded, and its unused tensors are gone; "
                "to save without them, call model.origin.unused.clear()",
            )
        return np.frombuffer(self.mapped, dtype, size, self.offset).reshape(self.shape)


def held_open(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Mapped: they take no memory, and outlive a file that is moved, replaced or removed."""
    files = {file: np.memmap(file, mode="r") for file in {x.file for x in tensors.values()}}
    return {name: dataclasses.replace(x, mapped=files[x.file]) for name, x in tensors.items()}


def list_tensors(
    source: Location, revision: str | None = None, wanted: Callable[[str], Any] = bool
) -> dict[str, StoredTensor]:
    """The `wanted` tensors. Of a hub model, only their shards are downloaded."""
    revision = resolve_revision(source, revision)
    files = fetch(source, SINGLE_FILE, INDEX, revision=revision)
    require(files, f"{source} has neither {SINGLE_FILE} nor {INDEX}; pickled weights are not read")
    shards = [SINGLE_FILE]  # As in transformers, a single file comes before an index.
    if SINGLE_FILE not in files:
        index = files[INDEX]
        shards = sorted({shard for name, shard in read_index(index).items() if wanted(name)})
        files = fetch(source, INDEX, *map(glob.escape, shards), revision=revision)
        for shard in shards:
            require(shard in files, f"{index.parent / shard} is missing, and {INDEX} names it")

    tensors: dict[str, StoredTensor] = {}
    for file in map(files.__getitem__, shards):
        for name, tensor in read_header(file).items():
            if name in tensors:
                raise InputError(f"tensor {name} is in both {tensors[name].file} and {file}")
            tensors[name] = tensor
    return {name: tensor for name, tensor in tensors.items() if wanted(name)}


def tensor_names(source: Location, revision: str | None) -> Collection[str] | None:
    """Without a download of weights. None if there are none to ask."""
    files = fetch(source, "config.json", INDEX, revision=revision)
    if files["config.json"].with_name(SINGLE_FILE).is_file():
        return list_tensors(source, revision)
    if INDEX in files:
        return read_index(files[INDEX])
    if revision is None or hub.is_offline_mode():
        return None
    with asking_the_hub(source), contextlib.suppress(hub.errors.EntryNotFoundError):
        header = hub.parse_safetensors_file_metadata(str(source), SINGLE_FILE, revision=revision)
        return header.tensors
    return None


def read_index(index: Path) -> dict[str, str]:
    """Each tensor's shard, as a path within the folder."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map from tensors to files")
    for shard in set(map(str, shards.values())):
        # Windows takes both separators, and drives too.
        path = PureWindowsPath(shard if shard.isprintable() else "")
        require(
            path.suffix == ".safetensors" and not path.anchor and ".." not in path.parts,
            f"{index} names {shard!r}, which is no safetensors file inside its folder",
        )
    return {name: shard.removeprefix("./") for name, shard in shards.items()}


def read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, "numpy") as checked:  # Checks the offsets against the file's size.
            names = checked.keys()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} cannot be read: {error}") from error
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data, status = stream.tell(), file.stat()
    tensors = {}
    for name in names:
        dtype, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        require(dtype in DTYPES, f"tensor {name} has unsupported dtype {dtype}")
        tensors[name] = StoredTensor(
            file, data + start, dtype, tuple(shape), status.st_ino, status.st_mtime_ns
        )
    return tensors


def copy_finite(name: str, values: np.ndarray, place: np.ndarray) -> None:
    """`place[...] = values`, unless they are not finite, or would not be in its dtype."""
    with np.errstate(over="ignore", invalid="ignore"):
        copy_into(place, values)
        if _is_finite(place):
            return
        require(_is_finite(values), f"tensor {name} holds NaN or infinity")
    raise InputError(
        f"tensor {name} reaches {float(np.abs(values).max()):g}, which {place.dtype} cannot hold; "
        "choose a dtype with a wider range, such as bfloat16 or float32"
    )


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype == ml_dtypes.bfloat16:  # Its `isfinite` would slow a load by half.
        positive, negative = (values.view(bits).max(initial=0) for bits in (np.int16, np.uint16))
        return bool(positive < 0x7F80 and negative < 0xFF80)
    return bool(np.isfinite(values).all())
