"""What a checkpoint holds beside its weights, kept so that an export can give it back."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from moe_jax.hf.files import fetch

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
    "generation_config.json",
)
Files = Mapping[str, bytes]


def read_files(source: str | os.PathLike[str], names: tuple[str, ...]) -> dict[str, bytes]:
    """Those of `names` that a folder or a hub model has."""
    folder = fetch(source, *names)
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Held in memory, so that the checkpoint may move or go."""

    settings: Mapping[str, Any] = dataclasses.field(repr=False)
    files: Files = dataclasses.field(repr=False)
    dtypes: Mapping[str, str | None] = dataclasses.field(repr=False, default_factory=dict)
    """Each tensor's name in the checkpoint, with its dtype unless it was quantised."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        # A model's static fields are hashed at each call of a jitted function.
        return hash(json.dumps(self.settings, sort_keys=True))
