"""Which files `data.path` stands for."""

import logging
import os
import sysconfig
from pathlib import Path

from moe_jax.errors import require

JSON_LINES = (".jsonl", ".ndjson")
PLAIN_TEXT = (".txt", ".text", ".md")
PARQUET = ".parquet"


def find_files(path: str | None) -> list[Path]:
    if path is None:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return [module for module in modules if module.stat().st_size]
    root = Path(path).expanduser()
    require(root.exists(), f"{path}: no such file or folder")
    if not root.is_dir():
        require(root.is_file(), f"{path} is no regular file, and data is read twice; save it first")
        return [root]

    files = []
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        if "run.json" in names and {".lock", "metrics.jsonl"} & {*names}:  # A run's log is no data.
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


def _raise(error: OSError) -> None:
    raise error
