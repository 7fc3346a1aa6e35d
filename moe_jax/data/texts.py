"""Reads documents and conversations from text, JSON Lines and Parquet files, as a stream."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from moe_jax.data.files import JSON_LINES, PARQUET
from moe_jax.data.records import Conversation, Text, parse_record
from moe_jax.errors import InputError, require

PIECE_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**23
"""A record is parsed and tokenized whole."""


def read_file(file: Path, text_key: str) -> Iterator[Text | Conversation]:
    """A text file is one document. In JSON Lines each line is, and in Parquet each row."""
    items: Iterator[Text | Conversation] = _pieces(file)
    if (suffix := file.suffix.lower()) in (*JSON_LINES, ".json", PARQUET):
        records = _rows(file, text_key) if suffix == PARQUET else _lines(file)
        items = (parse_record(where, record, text_key) for where, record in records)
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
        lines = iter(partial(stream.readline, MAX_RECORD_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            where = f"{file}, line {number}"
            _require_text(file, number, line)
            _require_short(where, len(line.removesuffix("\n")))
            if text := line.lstrip("\ufeff").strip():  # Files joined by cat keep their marks.
                yield where, _parse_line(where, text)


def _parse_line(where: str, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        reason = "it starts an array" if line[0] == "[" else f"{error.msg}, column {error.colno}"
        raise InputError(f"{where}: not one JSON object per line ({reason})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: cannot be read: {error}") from error


def _rows(file: Path, text_key: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # Late, since it is slow to load.

    try:
        # Buffered, or a whole row group would be held, and a file may be a single one.
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            columns = [name for name in (text_key, "messages", "tools") if name in names]
            require(
                columns, f"{file}: no {text_key!r} or 'messages' among {names}; set data.text_key"
            )
            batches = table.iter_batches(batch_size=256, columns=columns)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                where = f"{file}, row {number}"
                _require_short(where, sum(len(str(value or "")) for value in row.values()))
                yield where, _without_nulls(row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _require_short(where: str, characters: int) -> None:
    require(
        characters <= MAX_RECORD_CHARACTERS,
        f"{where}: longer than the {MAX_RECORD_CHARACTERS:,} characters that a record may have; "
        "split it, or save it as a text file, which may have any size",
    )


def _require_text(file: Path, first_line: int, text: str) -> None:
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = first_line + text.count("\n", 0, bad.start())
        nul = " (it holds a NUL)" * (bad.group() == "\0")
        raise InputError(f"{file}, line {line}: not UTF-8 text{nul}; save the file as UTF-8")
