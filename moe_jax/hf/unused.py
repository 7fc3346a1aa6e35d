"""Draft modules for speculative decoding. They change no logit, and an export gives them back."""

import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from moe_jax.errors import InputError, require
from moe_jax.hf.families.common import Settings
from moe_jax.hf.files import Location, fetch, resolve_revision
from moe_jax.hf.quantized import Tensor, pair_with_scales, scale_blocks
from moe_jax.hf.settings import pretrained_settings
from moe_jax.hf.tensors import StoredTensor, held_open, list_tensors, read_header
from moe_jax.hf.writing import write_whole
from moe_jax.models.config import ModelConfig

CHECKSUM = "crc32"


def draft_names(settings: Settings, config: ModelConfig) -> re.Pattern[str]:
    """Matches the prefix of V3's and GLM's extra layers, and of each `mtp` block not loaded."""
    first, count = settings["num_hidden_layers"], settings.get("num_nextn_predict_layers") or 0
    layers = [rf"model\.layers\.{layer}\." for layer in range(first, first + count)]
    return re.compile("|".join([r"mtp\.(?!0\.)" if config.mtp else r"mtp\.", *layers]))


def carried(drafts: Mapping[str, StoredTensor], settings: Settings) -> dict[str, Tensor]:
    """Readable until the export, whatever becomes of their files."""
    return pair_with_scales(held_open(drafts), scale_blocks(settings))


def keep_unused(source: Location, revision: str | None, config: ModelConfig, file: Path) -> None:
    """Copies any draft tensors to `file`, as they are stored, for a run to export later."""
    revision = resolve_revision(source, revision)
    names = draft_names(pretrained_settings(source, revision), config)
    if drafts := held_open(list_tensors(source, revision, names.match)):
        tensors = {name: tensor.read() for name, tensor in drafts.items()}
        write_whole(file, tensors | {CHECKSUM: _checksum(drafts)})
    else:
        file.unlink(missing_ok=True)  # Of a start that another model made here.


def kept_unused(
    source: Location, revision: str | None, config: ModelConfig, file: Path, settings: Settings
) -> dict[str, Tensor]:
    """What `keep_unused` copied; for a run that has no copy, what `source` still holds."""
    if fetch(file.parent, file.name):
        drafts = read_header(file)
        require(
            CHECKSUM in drafts and np.array_equal(drafts.pop(CHECKSUM).read(), _checksum(drafts)),
            f"{file} is damaged; remove it to take the draft layers from {source}",
        )
        return carried(drafts, settings)
    if (settings.get("num_nextn_predict_layers") or 0) <= config.mtp:
        return {}
    try:
        drafts = list_tensors(source, revision, draft_names(settings, config).match)
    except InputError as error:
        logging.getLogger(__name__).warning("The export has no draft layers: %s", error)
        return {}
    return carried(drafts, settings)


def _checksum(tensors: Mapping[str, StoredTensor]) -> np.ndarray:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.read().ravel().view(np.uint8).data, crc)
    return np.array([crc], np.int64)
