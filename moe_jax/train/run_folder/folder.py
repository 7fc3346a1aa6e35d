"""A run's folder: its record, log, checkpoints, corpus and tokenizer."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from moe_jax.data.tokenizing.tokenizer import Tokenizer
from moe_jax.errors import InputError, require
from moe_jax.hf.files import read_json
from moe_jax.hf.settings import pretrained_settings
from moe_jax.train.config import RunConfig
from moe_jax.train.config.schema import Config, from_values, to_values
from moe_jax.train.run_folder.checkpoints import latest_step

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Record:
    """What run.json holds."""

    format_version: int
    config: dict[str, Any]
    corpus_sha256: str
    tokenizer_files: list[str]
    pretrained_settings: dict[str, Any] | None
    seeds: list[tuple[int, int]] | None = None
    trained_rows: tuple[int, ...] = ()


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
        self.unused = path / "unused.safetensors"
        self.corpus = path / "corpus"
        self.tokenizer_files = path / "tokenizer"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.record.exists():
            files = self.metrics, self.load, self.timing, self.unused
            for ours in (*files, self.checkpoints, self.base, self.corpus, self.tokenizer_files):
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

    @property
    def steps_done(self) -> int:
        """Up to the latest checkpoint."""
        return (latest_step(self.checkpoints) or 0) if self.record.exists() else 0

    def write_record(self, config: RunConfig, tokenizer: Tokenizer, corpus: str) -> None:
        done, seed = self.steps_done, config.train.seed
        ours = self._read_record().tokenizer_files if self.record.exists() else []
        for name, content in tokenizer.files.items():
            file = self.tokenizer_files / name
            require(
                name in ours or not file.exists() or file.read_bytes() == content,
                f"{file} is not from a moe-jax run; move it, or choose another --out",
            )
        settings: dict[str, Any] | None
        if done:  # The checkpoint that it started from may be gone.
            settings = self._read_record().pretrained_settings
            seeds = [pair for pair in self.seeds() if pair[0] < done]
        else:
            source = config.pretrained
            settings = pretrained_settings(source, config.revision) if source else None
            seeds = []
        if not seeds or seeds[-1][1] != seed:
            seeds.append((done, seed))
        values = to_values(config)
        if config.data.path is not None:
            values["data"]["path"] = str(Path(config.data.path).expanduser().absolute())
        names, rows = sorted(tokenizer.files), self.trained_rows() if done else ()
        self._write(_Record(FORMAT_VERSION, values, corpus, names, settings, seeds, rows))
        for name, content in tokenizer.files.items():
            (self.tokenizer_files / name).parent.mkdir(parents=True, exist_ok=True)
            _replace(self.tokenizer_files / name, content)

    def record_trained_rows(self, tokens: Sequence[int]) -> None:
        self._write(dataclasses.replace(self._read_record(), trained_rows=tuple(tokens)))

    def trained_rows(self) -> tuple[int, ...]:
        """With LoRA, the tokens whose rows of the embedding and the head are trained too."""
        return self._read_record().trained_rows

    def config(self) -> RunConfig:
        return self._parse(RunConfig, self._read_record().config)

    def tokenizer(self) -> Tokenizer:
        names = self._read_record().tokenizer_files
        for name in map(Path, names):
            require(
                not name.is_absolute() and ".." not in name.parts,
                f"{self.record} names a tokenizer file outside the run: {name}",
            )
        return Tokenizer({name: (self.tokenizer_files / name).read_bytes() for name in names})

    def pretrained_settings(self) -> dict[str, Any]:
        """The config.json of the checkpoint that the run started from."""
        return self._read_record().pretrained_settings or {}

    def corpus_fingerprint(self) -> str:
        return self._read_record().corpus_sha256

    def seeds(self) -> list[tuple[int, int]]:
        """Each seed that the run has had, after the number of steps that were done before it."""
        return self._read_record().seeds or [(0, self.config().train.seed)]

    def _write(self, record: _Record) -> None:
        _replace(self.record, json.dumps(to_values(record), indent=2).encode() + b"\n")

    def _read_record(self) -> _Record:
        require(self.record.exists(), f"{self.path} is no run folder: it has no run.json")
        values = read_json(self.record)
        version = values.get("format_version")
        require(
            version == FORMAT_VERSION,
            f"{self.record} has format_version {version}; this release reads {FORMAT_VERSION}",
        )
        return self._parse(_Record, values)

    def _parse(self, kind: type[Config], values: Any) -> Config:
        try:
            return from_values(kind, values)
        except (InputError, RecursionError) as error:
            raise InputError(f"{self.record} is damaged: {error}") from error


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
