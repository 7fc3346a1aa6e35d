"""A run's folder: run.json, metrics.jsonl, checkpoints/ and any tokenizer.json."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import filelock

from moe_jax.errors import InputError, require
from moe_jax.hf.files import read_json
from moe_jax.train.config import MeshConfig, RunConfig
from moe_jax.train.schema import from_values, to_values
from moe_jax.train.tokenizer import Tokenizer, read_tokenizer_file

FORMAT_VERSION = 1

MAY_CHANGE_ON_RESUME = (
    "data.path",  # The corpus is compared by its tokens.
    "data.tokenizer",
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
        self.tokenizer_file = path / "tokenizer.json"
        self.shared_corpus = path / ".corpus"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.record.exists():
            for ours in (self.metrics, self.checkpoints, self.tokenizer_file):
                require(
                    not ours.exists(), f"{ours} is not from a moe-jax run; choose another --out"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"another process is training in {self.path}") from error
        with lock:
            yield

    def write_record(self, config: RunConfig, tokenizer: Tokenizer, corpus: str) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "config": to_values(config),
            "corpus_sha256": corpus,
            "tokenizer": tokenizer.model and {"end_of_text": tokenizer.end_of_text},
        }
        if config.data.path is not None:
            record["config"]["data"]["path"] = str(Path(config.data.path).expanduser().absolute())
        _replace(self.record, json.dumps(record, indent=2) + "\n")
        if tokenizer.model is not None:
            _replace(self.tokenizer_file, tokenizer.model.to_str())

    def config(self) -> RunConfig:
        return from_values(RunConfig, self._read_record()["config"])

    def tokenizer(self) -> Tokenizer:
        stored = self._read_record()["tokenizer"]
        if stored is None:
            return Tokenizer()
        return Tokenizer(read_tokenizer_file(self.tokenizer_file), stored["end_of_text"])

    def require_same_corpus(self, corpus: str, advice: str) -> None:
        require(
            corpus == self._read_record()["corpus_sha256"],
            f"the data (data.path, data.tokenizer) is not what {self.path} trained on; {advice}",
        )

    def require_same_run(self, config: RunConfig, corpus: str) -> None:
        advice = "choose another --out for a new run"
        changed = self._changes(config, MAY_CHANGE_ON_RESUME)
        require(not changed, f"{self.path} holds another run: {'; '.join(changed)}; {advice}")
        self.require_same_corpus(corpus, advice)

    def require_shared(self, config: RunConfig) -> None:
        """Each process of a run sees the folder that the first one wrote, and has its config."""
        require(
            self.shared_corpus.exists(),
            f"{self.path} must be one folder, on a file system that all processes share",
        )
        changed = self._changes(config, ("data.path",))
        require(not changed, f"the config differs from process 0's: {'; '.join(changed)}")

    def _changes(self, config: RunConfig, allowed: tuple[str, ...]) -> list[str]:
        old, new = (dict(_flatten(to_values(c))) for c in (self.config(), config))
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


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)
