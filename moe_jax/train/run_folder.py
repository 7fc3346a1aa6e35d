"""A run's folder: its record, log, checkpoints, corpus and tokenizer."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import filelock
from flax.traverse_util import flatten_dict

from moe_jax.errors import InputError, require
from moe_jax.hf.files import fetch, read_json
from moe_jax.train.config import MeshConfig, RunConfig
from moe_jax.train.schema import from_values, to_values
from moe_jax.train.tokenizer import Tokenizer

FORMAT_VERSION = 1
ADVICE = "choose another --out for a new run"

MAY_CHANGE_ON_RESUME = (
    "data.path",  # The corpus is compared by its tokens.
    "data.tokenizer",
    "data.chat_template",
    "data.text_key",
    "train.steps",
    "train.accumulation",
    "train.remat",
    "train.implementation",
    "train.eval_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.sample_tokens",
    *(f"mesh.{field.name}" for field in dataclasses.fields(MeshConfig)),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.base = path / "base"
        self.corpus = path / "corpus"
        self.tokenizer_files = path / "tokenizer"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.record.exists():
            for ours in (
                self.metrics,
                self.checkpoints,
                self.base,
                self.corpus,
                self.tokenizer_files,
            ):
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
        settings = config.pretrained and read_json(
            fetch(config.pretrained, "config.json") / "config.json"
        )
        record = {
            "format_version": FORMAT_VERSION,
            "config": to_values(config),
            "corpus_sha256": corpus,
            "tokenizer_files": sorted(tokenizer.files),
            "pretrained_settings": settings,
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

    def pretrained_settings(self) -> dict[str, Any] | None:
        """The config.json of the checkpoint that the run started from."""
        return self._read_record()["pretrained_settings"]

    def require_same_corpus(self, corpus: str) -> None:
        require(
            corpus == self._read_record()["corpus_sha256"],
            f"the data (data.path, data.tokenizer) is not what {self.path} trained on; {ADVICE}",
        )

    def require_same_run(self, config: RunConfig) -> None:
        changed = self._changes(config, MAY_CHANGE_ON_RESUME)
        require(not changed, f"{self.path} holds another run: {'; '.join(changed)}; {ADVICE}")

    def require_shared(self, config: RunConfig) -> None:
        """Each process of a run sees the folder that the first one wrote, and has its config."""
        require(
            self.record.exists(),
            f"{self.path} must be one folder, on a file system that all processes share",
        )
        changed = self._changes(config, ("data.path",))
        require(not changed, f"the config differs from process 0's: {'; '.join(changed)}")

    def _changes(self, config: RunConfig, allowed: tuple[str, ...]) -> list[str]:
        old, new = (flatten_dict(to_values(c), sep=".") for c in (self.config(), config))
        return [
            f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in old | new
            if old.get(key) != new.get(key) and key not in allowed
        ]

    def open_metrics(self, steps_done: int) -> TextIO:
        """For appending, without the lines of steps that the checkpoint does not hold."""
        with self.metrics.open("a+b") as log:
            log.seek(0)
            log.truncate(sum(len(line) for line in islice(log, steps_done) if line.endswith(b"\n")))
        return self.metrics.open("a", encoding="utf-8", buffering=1)

    def _read_record(self) -> dict[str, Any]:
        record = read_json(self.record)
        version = record.get("format_version")
        require(
            version == FORMAT_VERSION,
            f"{self.record} has format_version {version}; this release reads {FORMAT_VERSION}",
        )
        return record


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
