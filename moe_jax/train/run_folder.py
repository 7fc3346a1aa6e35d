"""A run's folder: its record, log, checkpoints, corpus and tokenizer."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from moe_jax.data.tokenizer import Tokenizer
from moe_jax.errors import InputError, require
from moe_jax.hf.files import read_json
from moe_jax.hf.load import pretrained_settings
from moe_jax.train.config import RunConfig
from moe_jax.train.schema import from_values, to_values

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.load = path / "load.jsonl"
        self.timing = path / "timing.jsonl"
        self.tensorboard = path / "tensorboard"
        self.profile = path / "profile"
        self.checkpoints = path / "checkpoints"
        self.base = path / "base"
        self.corpus = path / "corpus"
        self.tokenizer_files = path / "tokenizer"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.record.exists():
            logs = self.metrics, self.load, self.timing
            for ours in (*logs, self.checkpoints, self.base, self.corpus, self.tokenizer_files):
                require(
                    not ours.exists(), f"{ours} is not from a moe-jax run; choose another --out"
                )
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"another process is training in {self.path}") from error
        try:
            with lock:
                yield
        finally:
            if not self.record.exists():  # A run that was refused leaves nothing.
                with contextlib.suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def write_record(self, config: RunConfig, tokenizer: Tokenizer, corpus: str) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "config": to_values(config),
            "corpus_sha256": corpus,
            "tokenizer_files": sorted(tokenizer.files),
            "pretrained_settings": config.pretrained and pretrained_settings(config.pretrained),
        }
        if config.data.path is not None:
            record["config"]["data"]["path"] = str(Path(config.data.path).expanduser().absolute())
        _replace(self.record, json.dumps(record, indent=2).encode() + b"\n")
        for name, content in tokenizer.files.items():
            self.tokenizer_files.mkdir(exist_ok=True)
            _replace(self.tokenizer_files / name, content)

    def config(self) -> RunConfig:
        return from_values(RunConfig, self._read_record()["config"])

    def tokenizer(self) -> Tokenizer:
        names = [Path(name).name for name in self._read_record()["tokenizer_files"]]
        return Tokenizer({name: (self.tokenizer_files / name).read_bytes() for name in names})

    def pretrained_settings(self) -> dict[str, Any]:
        """The config.json of the checkpoint that the run started from."""
        return self._read_record()["pretrained_settings"]

    def corpus_fingerprint(self) -> str:
        return self._read_record()["corpus_sha256"]

    def _read_record(self) -> dict[str, Any]:
        require(self.record.exists(), f"{self.path} is no run folder: it has no run.json")
        record = read_json(self.record)
        version = record.get("format_version")
        require(
            version == FORMAT_VERSION,
            f"{self.record} has format_version {version}; this release reads {FORMAT_VERSION}",
        )
        for key in ("config", "corpus_sha256", "tokenizer_files", "pretrained_settings"):
            require(key in record, f"{self.record} is damaged: it has no {key!r}")
        return record


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say by itself where it went."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
