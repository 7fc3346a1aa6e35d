"""A tokenized corpus, and the packed batches cut from it."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from moe_jax.errors import require
from moe_jax.train.config import DataConfig
from moe_jax.train.texts import find_files, read_documents
from moe_jax.train.tokenizer import Tokenizer


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "batch seq"]
    segment_ids: Int[np.ndarray, "batch seq"]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """All documents end to end."""

    tokens: Int[np.ndarray, " tokens"]
    starts_document: Bool[np.ndarray, " tokens"]

    def __len__(self) -> int:
        return len(self.tokens)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.tokens.data)
        digest.update(self.starts_document.data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        np.save(folder / "tokens.npy", self.tokens)
        np.save(folder / "starts.npy", self.starts_document)

    @classmethod
    def mapped(cls, folder: Path) -> "Corpus":
        """A saved corpus, of which only the rows that are asked for get read."""
        return cls(*(np.load(folder / f"{name}.npy", "r") for name in ("tokens", "starts")))

    def split(self, config: DataConfig) -> tuple["Corpus", "Corpus | None"]:
        """The training part, and the held-out end."""
        if not config.held_out:
            return self, None
        cut = len(self) - min(max(int(len(self) * config.held_out), 2), config.max_held_out_tokens)
        require(cut >= 2, f"{config.path} has {len(self)} tokens: too few to hold some out")
        parts = slice(cut), slice(cut, None)
        train, held_out = (Corpus(self.tokens[p], self.starts_document[p]) for p in parts)
        return train, held_out

    def shuffled_batch(
        self, step: int, rows: int, length: int, seed: int, part: slice = slice(None)
    ) -> Batch:
        """`part` of a step's rows: a function of the step alone, so a resumed run sees the same.

        Each epoch cuts the corpus, as a ring, at a new offset, and shuffles the rows.
        """
        rows_per_epoch = -(-len(self) // length)
        starts = []
        for row in range(step * rows, (step + 1) * rows)[part]:
            epoch, place = divmod(row, rows_per_epoch)
            starts.append(_row_starts(seed, epoch, rows_per_epoch, length)[place])
        return self._batch((np.array(starts)[:, None] + np.arange(length)) % len(self))

    def batches_in_order(self, rows: int, length: int, limit: int | None = None) -> Iterator[Batch]:
        """Consecutive rows, at most `limit` of them. The last batch ends in padding."""
        stop = len(self) if limit is None else min(len(self), limit * length)
        rows = min(rows, -(-stop // length))
        for start in range(0, stop, rows * length):
            index = start + np.arange(rows * length).reshape(rows, length)
            tokens, segment_ids = self._batch(np.minimum(index, stop - 1))
            yield Batch(tokens, segment_ids * (index < stop))

    def _batch(self, index: np.ndarray) -> Batch:
        segment_ids = 1 + np.cumsum(self.starts_document[index], axis=1, dtype=np.int32)
        return Batch(self.tokens[index].astype(np.int32), segment_ids)


@functools.lru_cache(maxsize=2)
def _row_starts(seed: int, epoch: int, rows: int, length: int) -> np.ndarray:
    # NumPy promises that this generator's stream never changes between releases.
    random = np.random.RandomState([seed, epoch])
    return random.randint(length) + length * random.permutation(rows)


def load_corpus(config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
    documents = []
    for file in find_files(config.path):
        encoded = tokenizer.encode_documents(read_documents(file, config.text_key))
        largest = max(ids.max(initial=0) for ids in encoded)
        require(
            largest < vocab_size,
            f"{file} has token id {largest}, outside the model's vocabulary of {vocab_size}",
        )
        documents += [ids for ids in encoded if len(ids)]
    require(
        any(len(ids) > 1 for ids in documents),
        f"{config.path} has nothing to predict: no document is longer than one token",
    )
    tokens, lengths = np.concatenate(documents), np.array([len(ids) for ids in documents])
    starts_document = np.zeros(len(tokens), bool)
    starts_document[np.cumsum(lengths) - lengths] = True
    return Corpus(tokens, starts_document)
