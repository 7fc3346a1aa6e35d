"""Reads documents from text and JSON Lines files."""

import json
import logging
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from moe_jax.errors import InputError, require

JSON_LINES = (".jsonl", ".ndjson")
PLAIN_TEXT = (".txt", ".text", ".md")


def find_files(path: str | None) -> list[Path]:
    if path is None:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return [module for module in modules if module.stat().st_size]
    root = Path(path).expanduser()
    require(root.exists(), f"{path}: no such file or folder")
    if not root.is_dir():
        return [root]

    files = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        if "run.json" in names and "metrics.jsonl" in names:  # A run's log is no data.
            subfolders[:] = []
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    suffixes = (*PLAIN_TEXT, *JSON_LINES)
    readable = sorted(file for file in files if file.suffix.lower() in suffixes)
    require(readable, f"{path} holds no data: no file ends in {', '.join(suffixes)}")
    if skipped := sorted(set(files) - set(readable)):
        logging.getLogger(__name__).warning(
            "Skipping %d files, such as %s, that do not end in %s",
            *(len(skipped), skipped[0], ", ".join(suffixes)),
        )
    return readable


def read_documents(file: Path, text_key: str) -> list[str]:
    """A text file is one document. In JSON Lines, each line is."""
    if file.suffix.lower() in (*JSON_LINES, ".json"):
        lines = ((where, line) for where, line in _lines(file) if line.strip())
        documents = [_text_of(where, line, text_key) for where, line in lines]
    else:
        documents = ["".join(line for _, line in _lines(file))]
    require(any(text.strip() for text in documents), f"{file} is empty: it holds no text")
    return [text for text in documents if text]


def _lines(file: Path) -> Iterator[tuple[str, str]]:
    # Undecodable bytes become surrogates, so that the error can name their line.
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(stream, 1):
            where = f"{file}, line {number}"
            _require_utf8(where, line)
            require("\0" not in line, f"{where}: not UTF-8 text (it holds a NUL byte)")
            yield where, line


def _text_of(where: str, line: str, key: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not one JSON object per line ({error.msg}, column {error.colno})"
        ) from error
    require(isinstance(record, dict), f'{where}: expected an object such as {{"{key}": "..."}}')
    require(key in record, f"{where}: no {key!r} among {list(record)}; set data.text_key")
    require(isinstance(record[key], str), f"{where}: {key!r} must be a string")
    _require_utf8(where, record[key])
    return record[key]


def _require_utf8(where: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: not UTF-8 text; save the file as UTF-8") from error


def _raise(error: OSError) -> None:
    raise error
