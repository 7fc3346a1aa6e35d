"""What a checkpoint holds that changes no logit of its text model. An export gives it back.

That is any draft module for speculative decoding, and the rest of a multimodal model.
"""

import logging
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from moe_jax.errors import InputError, require
from moe_jax.hf.families import family_of
from moe_jax.hf.families.common import Settings
from moe_jax.hf.files import Location, fetch, resolve_revision
from moe_jax.hf.multimodal import OTHER_FILES, WHOLE, find_prefix, with_prefix
from moe_jax.hf.origin import TOKENIZER_FILES, Files, Origin, read_files
from moe_jax.hf.quantized import Tensor, pair_with_scales, scale_blocks
from moe_jax.hf.settings import pretrained_settings
from moe_jax.hf.tensors import (
    DTYPES,
    StoredTensor,
    held_open,
    list_tensors,
    read_header,
    tensor_names,
)
from moe_jax.hf.writing import write_whole
from moe_jax.models.config import ModelConfig

CHECKSUM, PREFIX, FILE = "crc32", "text_prefix", "file:"
"""Names in a run's copy that are no weights. The last two hold bytes."""
IMAGE_BIAS = ".gate.bias_vl"
"""DeepSeek's routers have a second expert bias, for image tokens."""


def is_unused(settings: Settings, config: ModelConfig, prefix: str) -> Callable[[str], bool]:
    """Tells these tensors by name. Any other that the model does not take is an error."""
    first = settings.get("num_hidden_layers") or config.num_layers
    count = settings.get("num_nextn_predict_layers") or 0
    layers = (f"model.layers.{layer}." for layer in range(first, first + count))
    starts = "mtp.", "model.mtp.", "model.mtp_", *layers
    drafts = tuple(with_prefix(start, prefix) for start in starts)
    family = family_of(settings)
    loaded_mtp = with_prefix(family.mtp_prefix, prefix) if config.mtp and family.mtp_prefix else ()
    text: tuple[str, ...] = ("",)
    if WHOLE in settings:
        text = *(with_prefix(root, prefix) for root in family.roots()), *filter(None, [prefix])

    def test(name: str) -> bool:
        is_draft = name.startswith(drafts) and not name.startswith(loaded_mtp)
        return is_draft or name.endswith(IMAGE_BIAS) or not name.startswith(text)

    return test


def announce(names: Collection[str]) -> None:
    module = re.compile(r"((model|language_model|layers)\.)*[^.]*")
    matches = filter(None, map(module.match, names))
    patterns = {f"*{IMAGE_BIAS}" if x.string.endswith(IMAGE_BIAS) else f"{x[0]}.*" for x in matches}
    if modules := sorted(patterns):
        logging.getLogger(__name__).warning(
            "The tensors %s change no logit of the text model and are not trained; "
            "an export keeps them",
            ", ".join(modules),
        )


def carried(unused: Mapping[str, StoredTensor], settings: Settings) -> dict[str, Tensor]:
    """Readable until the export, whatever becomes of their files."""
    return pair_with_scales(held_open(unused), scale_blocks(settings))


def other_files(source: Location, revision: str | None, settings: Settings) -> Files:
    """Of a multimodal checkpoint: those beside its config, weights and tokenizer."""
    files = read_files(source, OTHER_FILES, revision) if WHOLE in settings else {}
    return {
        name: content
        for name, content in files.items()
        if name not in ("config.json", *TOKENIZER_FILES) and not name.endswith(".index.json")
    }


def keep_unused(source: Location, revision: str | None, config: ModelConfig, file: Path) -> None:
    """Copies them all to `file`, as they are stored, for a run to export later."""
    revision = resolve_revision(source, revision)
    settings = pretrained_settings(source, revision)
    unused, prefix = _list_unused(source, revision, settings, config)
    texts = {FILE + name: x for name, x in other_files(source, revision, settings).items()}
    texts |= {PREFIX: prefix.encode()} if prefix else {}
    tensors = {name: tensor.read() for name, tensor in held_open(unused).items()}
    tensors |= {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
    if tensors:
        write_whole(file, tensors | {CHECKSUM: _checksum(tensors)})
    else:
        file.unlink(missing_ok=True)  # Of a start that another model made here.


def kept_unused(
    source: Location, revision: str | None, config: ModelConfig, file: Path, settings: Settings
) -> Origin:
    """What `keep_unused` copied; for a run that has no copy, what `source` still holds."""
    if fetch(file.parent, file.name):
        return _read_copy(file, source, settings)
    if WHOLE not in settings and (settings.get("num_nextn_predict_layers") or 0) <= config.mtp:
        return Origin(settings, {})
    try:
        unused, prefix = _list_unused(source, revision, settings, config)
    except InputError as error:
        require(WHOLE not in settings, f"{file} had the rest of the model, and is gone: {error}")
        logging.getLogger(__name__).warning("The export has no draft layers: %s", error)
        return Origin(settings, {})
    files = other_files(source, revision, settings)
    return Origin(settings, {}, unused=carried(unused, settings), prefix=prefix, other_files=files)


def _list_unused(
    source: Location, revision: str | None, settings: Settings, config: ModelConfig
) -> tuple[dict[str, StoredTensor], str]:
    prefix = find_prefix(tensor_names(source, revision) or list_tensors(source, revision))
    return list_tensors(source, revision, is_unused(settings, config, prefix)), prefix


def _read_copy(file: Path, source: Location, settings: Settings) -> Origin:
    stored = held_open(read_header(file))
    tensors = {name: tensor.read() for name, tensor in stored.items() if name != CHECKSUM}
    require(
        CHECKSUM in stored and np.array_equal(stored.pop(CHECKSUM).read(), _checksum(tensors)),
        f"{file} is damaged; remove it to take its tensors from {source}",
    )
    prefix = stored.pop(PREFIX).read().tobytes().decode() if PREFIX in stored else ""
    files = {  # By the last part of a name, so that a stranger's run writes only into the export.
        Path(name.removeprefix(FILE)).name: stored.pop(name).read().tobytes()
        for name in tensors
        if name.startswith(FILE)
    }
    return Origin(settings, {}, unused=carried(stored, settings), prefix=prefix, other_files=files)


def _checksum(tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    crc, dtype_names = 0, {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {dtype_names[tensor.dtype]} {tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.ravel().view(np.uint8).data, crc)
    return np.array([crc], np.int64)
