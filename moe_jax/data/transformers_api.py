"""transformers, imported late and shown only the bytes of a tokenizer's files."""

import functools
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from moe_jax.errors import InputError, require
from moe_jax.hf.files import parse_json

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
OUTSIDE_REFERENCES = ("_file", "_files", "_path", "vocab", "merges", "init_inputs", "auto_map")
"""The ends of the settings by which a stranger could name code, or files elsewhere."""


@functools.cache
def import_transformers() -> Any:
    """Without its advice to install torch, which tokenizers do not need."""
    logging.getLogger("transformers").addFilter(
        lambda record: "PyTorch was not found" not in str(record.msg)
    )
    import transformers

    return transformers


@functools.lru_cache(maxsize=4)
def auto_tokenizer(files: tuple[tuple[str, bytes], ...]) -> Any:
    """What `AutoTokenizer` makes of a folder with these files."""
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
