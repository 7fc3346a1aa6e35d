"""Which split each file of a folder belongs to, by the conventions of the Hugging Face hub.

`datasets` applies the first naming scheme that any file fits to the whole folder, which can
leave a test set among the training files. Here each file is judged by its own path.
"""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from moe_jax.errors import InputError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
KEYWORDS = {
    TEST: "test|testing|eval|evaluation",
    VALIDATION: "validation|valid|dev|val",
    TRAIN: "train|training",
}
SEPARATOR = r"[-._ \d]"
WHOLE_NAME = rf"(?i)^(?:{{}})(?:{SEPARATOR}|-of-)*(?:\.\w+)*$"
"""As `train`, `test.jsonl.gz` or `train-00000-of-00002.parquet`."""
PART_OF_NAME = rf"(?i)(?:^|{SEPARATOR})(?:{{}})(?:{SEPARATOR}|$)"


def assign_splits(folder: Path, names: list[str]) -> dict[str, str | None]:
    """The split of each path below `folder`, or None if the folder's splits leave it out."""
    if patterns := _card_patterns(folder / "README.md"):
        return {name: next((s for s, p in patterns if p.match(name)), None) for name in names}
    named = {name: _split_in(name, WHOLE_NAME) or _split_in(name, PART_OF_NAME) for name in names}
    training = [name for name, split in named.items() if split == TRAIN]
    # Among many documents, "the-train-robbery.txt" does not make the others superfluous.
    has_training_split = any(_split_in(name, WHOLE_NAME) for name in training) or (
        training and 2 * sum(map(bool, named.values())) > len(names)
    )
    return {name: split or (None if has_training_split else TRAIN) for name, split in named.items()}


def _split_in(path: str, form: str) -> str | None:
    for part in reversed(path.split("/")):
        for split, keywords in KEYWORDS.items():
            if re.search(form.format(keywords), part):
                return split
    return None


def _card_patterns(card: Path) -> list[tuple[str, re.Pattern[str]]]:
    """The `data_files` that a data set's card declares, those of test splits first."""
    if not card.is_file() or b"data_files" not in card.read_bytes():
        return []
    from fsspec.utils import glob_translate
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(card) or {}).get("configs") or []
        default = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
        patterns = [
            (
                split,
                re.compile(glob_translate(str(PurePosixPath(config.get("data_dir", ""), glob)))),
            )
            for config in default or configs
            for entry in _listed(config.get("data_files", []))
            for split, glob in _globs(entry)
        ]
    except Exception as error:  # The YAML parser's errors, and those of any wrong shape.
        raise InputError(f"{card}: its configs cannot be read: {error}") from error
    return sorted(patterns, key=lambda pair: list(KEYWORDS).index(pair[0]))


def _globs(entry: Any) -> list[tuple[str, str]]:
    if isinstance(entry, str):
        return [(TRAIN, entry)]
    split = _split_in(entry["split"], PART_OF_NAME) or TRAIN
    return [(split, glob) for glob in _listed(entry["path"])]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
