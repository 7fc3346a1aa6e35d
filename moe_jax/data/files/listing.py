"""Which files `data.path` stands for."""

import os
import re
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from moe_jax.data.files.formats import READERS, format_of
from moe_jax.data.files.records import SkippedData
from moe_jax.data.files.splits import TEST, TRAIN, VALIDATION, assign_splits
from moe_jax.errors import require

TOKENS, FLAGS, RECORD = CORPUS_FILES = "tokens.bin", "flags.bin", "corpus.json"
DESCRIPTIONS = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|metadata\.(csv|jsonl?)"
    r"|(config|state|dataset_(infos?|dict))\.json"
)
"""The names of a data set's card and its like."""


class DataFile(NamedTuple):
    path: Path
    name: str
    """Below `data.path`."""
    split: str = TRAIN


class Listing(NamedTuple):
    files: list[DataFile]
    """Those of the training split, then those of any validation split."""
    skipped: SkippedData


def find_files(path: str | None, *, to_score: bool = False) -> Listing:
    """The files to train on. `to_score`: a folder's validation split, else its test split."""
    skipped = SkippedData()
    if path is None:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return Listing([DataFile(m, m.name) for m in modules if m.stat().st_size], skipped)
    root = Path(path).expanduser()
    require(root.exists(), f"{path}: no such file or folder")
    if not root.is_dir():
        require(root.is_file(), f"{path} is no regular file, and data is read twice; save it first")
        return Listing([DataFile(root, root.name)], skipped)

    names = data_names(root, skipped)
    require(
        names,
        "; ".join(
            [f"{path} holds no data: no file ends in {', '.join(READERS)}", *skipped.lines()]
        ),
    )
    by_split = _each_file_once(root, assign_splits(root, names), skipped)
    wanted = [TRAIN, VALIDATION]
    if to_score:
        wanted = [split for split in (VALIDATION, TEST, TRAIN) if by_split[split]][:1]
    for split, own in by_split.items():
        for name in own if split not in wanted else []:
            skipped.add(f"the {split} split" if split else "in none of the folder's splits", name)
    require(
        wanted and by_split[wanted[0]],
        f"{path} has no training split ({'; '.join(skipped.lines())}); "
        "to read a file whatever its name, give it as data.path",
    )
    files = [
        DataFile(root / name, name, TRAIN if to_score else split)
        for split in wanted
        for name in by_split[split]
    ]
    return Listing(files, skipped)


def data_names(root: Path, skipped: SkippedData) -> list[str]:
    """The paths below `root` of the files that may hold data."""
    names = []
    for name in _walk(root, "", frozenset()):
        if DESCRIPTIONS.fullmatch(name.rpartition("/")[2]):
            skipped.add("describes the data", name)
        elif format_of(name) not in READERS:
            skipped.add("of no format that is read", name)
        else:
            names.append(name)
    return names


def is_run_folder(names: Collection[str]) -> bool:
    """A run's log is no data."""
    return "run.json" in names and (".lock" in names or "metrics.jsonl" in names)


def _walk(folder: Path, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if is_run_folder(entries) or (real := os.path.realpath(folder)) in ancestors:
        return
    if RECORD in entries and entries.keys() & {TOKENS, FLAGS}:
        entries = {name: entry for name, entry in entries.items() if name not in CORPUS_FILES}
    for name, entry in sorted(entries.items()):
        if name.startswith((".", "__MACOSX", "__pycache__", "~$")):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{name}/", ancestors | {real})
        else:
            yield prefix + name


def _each_file_once(
    root: Path, splits: dict[str, str | None], skipped: SkippedData
) -> dict[str | None, list[str]]:
    """A file that links give several names belongs to the most protected of their splits."""
    by_split: dict[str | None, list[str]] = {TEST: [], VALIDATION: [], TRAIN: [], None: []}
    seen, rank = set(), list(by_split)
    for name in sorted(splits, key=lambda name: rank.index(splits[name])):
        status = (file := root / name).stat()
        require(file.is_file(), f"{file} is no regular file, and data is read twice; save it first")
        identity = (status.st_dev, status.st_ino) if status.st_ino else file.resolve()
        if identity in seen:
            skipped.add("another name of the same file", name)
        else:
            by_split[splits[name]].append(name)
        seen.add(identity)
    return by_split
