"""Reads documents and conversations from text, JSON Lines and Parquet files, as a stream."""

import contextlib
import json
import logging
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.errors import InputError, require

JSON_LINES = (".jsonl", ".ndjson")
PLAIN_TEXT = (".txt", ".text", ".md")
PARQUET = ".parquet"
PIECE_CHARACTERS = 2**16


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    before: str = ""
    """The end of the piece before; empty in the first."""
    is_last: bool = True


class Conversation(NamedTuple):
    where: str
    messages: list[dict[str, Any]]
    tools: Any = None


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
    suffixes = (*PLAIN_TEXT, *JSON_LINES, PARQUET)
    readable = sorted(file for file in files if file.suffix.lower() in suffixes)
    require(readable, f"{path} holds no data: no file ends in {', '.join(suffixes)}")
    if skipped := sorted(set(files) - set(readable)):
        logging.getLogger(__name__).warning(
            "Skipping %d files, such as %s, that do not end in %s",
            *(len(skipped), skipped[0], ", ".join(suffixes)),
        )
    return readable


def read_file(file: Path, text_key: str) -> Iterator[Text | Conversation]:
    """A text file is one document. In JSON Lines each line is, and in Parquet each row."""
    items: Iterator[Text | Conversation] = _pieces(file)
    if (suffix := file.suffix.lower()) in (*JSON_LINES, ".json", PARQUET):
        records = _rows(file, text_key) if suffix == PARQUET else _lines(file)
        items = (_item(where, record, text_key) for where, record in records)
    has_text = False
    for item in items:
        has_text |= isinstance(item, Conversation) or bool(item.text.strip())
        if item != Text(""):
            yield item
    require(has_text, f"{file} is empty: it holds no text")


def _open(file: Path) -> Any:
    # Undecodable bytes become surrogates, so that the error can name their line.
    return file.open(encoding="utf-8-sig", errors="surrogateescape")


def _pieces(file: Path) -> Iterator[Text]:
    """Cuts before a word, where no tokenizer merges, unless a whole piece has none."""
    before, line = "", 1
    with _open(file) as stream:
        text = stream.read(PIECE_CHARACTERS)
        while True:
            more = stream.read(PIECE_CHARACTERS)
            word = more and (
                re.search(r"(?s).*\w(?= \w)", text) or re.search(r"(?s).*\w(?=\s)", text)
            )
            piece = word.group() if word else text
            _require_text(file, line, piece)
            yield Text(piece, before, is_last=not more)
            if not more:
                return
            before, text, line = piece[-64:], text[len(piece) :] + more, line + piece.count("\n")


def _lines(file: Path) -> Iterator[tuple[str, Any]]:
    with _open(file) as stream:
        for number, line in enumerate(stream, 1):
            _require_text(file, number, line)
            if line.strip():
                try:
                    yield f"{file}, line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise InputError(
                        f"{file}, line {number}: not one JSON object per line "
                        f"({error.msg}, column {error.colno})"
                    ) from error


def _rows(file: Path, text_key: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # Late, since it is slow to load.

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            names = table.schema_arrow.names
            columns = [name for name in (text_key, "messages", "tools") if name in names]
            require(
                columns, f"{file}: no {text_key!r} or 'messages' among {names}; set data.text_key"
            )
            batches = table.iter_batches(batch_size=256, columns=columns)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield f"{file}, row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _item(where: str, record: Any, key: str) -> Text | Conversation:
    require(isinstance(record, dict), f'{where}: expected an object such as {{"{key}": "..."}}')
    # Many chat data sets carry a rendered copy in "text". A key that the user named wins.
    messages = record.get("messages" if key == "text" else key)
    if isinstance(messages, list) or (key == "text" and messages is not None):
        return Conversation(where, _messages(where, messages), _tools(where, record.get("tools")))
    require(key in record, f"{where}: no {key!r} among {list(record)}; set data.text_key")
    require(isinstance(record[key], str), f"{where}: {key!r} must be a string")
    require(is_text(record[key]), f"{where}: not UTF-8 text")
    return Text(record[key])


def _messages(where: str, messages: Any) -> list[dict[str, Any]]:
    shape = f'{where}: messages must be a list of {{"role": "...", "content": "..."}}'
    require(isinstance(messages, list) and all(isinstance(m, dict) for m in messages), shape)
    messages = [message | {"content": _content(message)} for message in messages]
    require(
        all(isinstance(m.get("role"), str) and isinstance(m["content"], str) for m in messages),
        shape,
    )
    require(
        any(message["role"] == "assistant" for message in messages),
        f"{where}: no message has the role 'assistant', so there is nothing to learn",
    )
    return messages


def _content(message: dict[str, Any]) -> Any:
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        return "".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    return "" if content is None and message.get("tool_calls") else content


def _tools(where: str, tools: Any) -> Any:
    """Data sets often store them as JSON text, since their fields differ from row to row."""
    with contextlib.suppress(json.JSONDecodeError):
        tools = json.loads(tools or "null") if isinstance(tools, str) else tools
    require(isinstance(tools, list | None), f"{where}: tools must be a list")
    return tools


def is_text(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def _require_text(file: Path, first_line: int, text: str) -> None:
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = first_line + text.count("\n", 0, bad.start())
        raise InputError(f"{file}, line {line}: not UTF-8 text; save the file as UTF-8")


def _raise(error: OSError) -> None:
    raise error
