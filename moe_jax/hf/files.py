"""Finds a model's files, in a folder or on the hub."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from moe_jax.errors import InputError, require


def fetch(source: str | os.PathLike[str], *patterns: str) -> Path:
    """The folder `source`; or a hub model's files that match `patterns`, downloaded."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    require(not folder.exists(), f"{source} is a file; give the folder that holds it")
    require(
        isinstance(source, str) and not source.startswith((".", "/", "~")),
        f"{source}: no such folder",
    )
    try:
        return _download(str(source), patterns)
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{source} is no folder, and the hub did not supply it: {reason}"
        ) from error


@functools.cache
def _download(repository: str, patterns: tuple[str, ...]) -> Path:
    """Cached, because a command asks for the same files several times."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=list(patterns)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def parse_json(content: bytes, name: str) -> dict[str, Any]:
    try:
        values = json.loads(content)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
    require(isinstance(values, dict), f"{name} must hold a JSON object")
    return values
