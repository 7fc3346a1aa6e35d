"""transformers, imported late and shown only the bytes of a tokenizer's files."""

import contextlib
import functools
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from moe_jax.errors import InputError, require
from moe_jax.hf.files import parse_json
from moe_jax.hf.origin import Files
from moe_jax.without_torch import unneeded_torch_hidden

REMARKS = ("PyTorch was not found", "You are using a model of type")
PROBE = "It's 1234 o'clock,\n\n  café 中"
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
OUTSIDE_REFERENCES = ("_file", "_files", "_path", "vocab", "merges", "init_inputs", "auto_map")
"""The ends of the settings by which a stranger could name code, or files elsewhere."""


@functools.cache
def import_transformers() -> Any:
    """Without its remarks on models, which do not bear on tokenizers."""
    for name in ("transformers", "transformers.configuration_utils"):
        logging.getLogger(name).addFilter(lambda record: not str(record.msg).startswith(REMARKS))
    with unneeded_torch_hidden():
        import transformers

    return transformers


def auto_tokenizer(files: Files) -> Any:
    """What `AutoTokenizer` makes of a folder with these files."""
    return _load(tuple(sorted(files.items())))


def agree(tokenizer: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # As for a word outside a closed vocabulary.
        return tokenizer.tokenize(PROBE) == other.tokenize(PROBE)
    return False


@functools.lru_cache(maxsize=4)
def _load(files: tuple[tuple[str, bytes], ...]) -> Any:
    transformers = import_transformers()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files:
            if name in SETTINGS:
                settings = parse_json(content, name).items()
                own = {
                    key: value for key, value in settings if not key.endswith(OUTSIDE_REFERENCES)
                }
                content = json.dumps(own).encode()
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # The `tokenizers` library raises nothing narrower.
            names = ", ".join(name for name, _ in files)
            raise InputError(f"the tokenizer ({names}) cannot be read: {error}") from error
    require(
        hasattr(tokenizer, "backend_tokenizer"),
        f"{type(tokenizer).__name__} is no tokenizer of the `tokenizers` library",
    )
    return tokenizer
