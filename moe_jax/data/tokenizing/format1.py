"""How a corpus of format 1 names its source, by which its run knows its data when it resumes."""

import hashlib
import json
import os
from pathlib import Path

from moe_jax.data.config import DataConfig
from moe_jax.data.files.listing import find_files, is_run_folder
from moe_jax.data.tokenizing.storage import hash_file
from moe_jax.data.tokenizing.tokenizer import MODEL_TYPE, Tokenizer

SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".parquet")


def is_fingerprint(fingerprint: str) -> bool:
    return len(fingerprint) == 2 * hashlib.sha256().digest_size


def source_digest(config: DataConfig, tokenizer: Tokenizer) -> str:
    digest = hashlib.sha256(json.dumps(config.text_key).encode())
    for name, content in sorted(tokenizer.files.items()):
        if name != MODEL_TYPE and "/" not in name:
            digest.update(name.encode() + hashlib.sha256(content).digest())
    for file in _files(config.path):
        content = hash_file(file, hashlib.sha256).digest()
        digest.update(file.suffix.encode(errors="replace") + content)
    return digest.hexdigest()


def _files(path: str | None) -> list[Path]:
    """All of a folder's files were read, whatever their split."""
    if path is None or not (root := Path(path).expanduser()).is_dir():
        return [file.path for file in find_files(path).files]
    files = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if is_run_folder(names):
            subfolders[:], names = [], []
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.suffix.lower() in SUFFIXES)
