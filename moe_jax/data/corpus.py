"""A tokenized corpus, mapped from disk, and the packed batches cut from it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from moe_jax.data.config import DataConfig
from moe_jax.errors import InputError, require, require_ids
from moe_jax.hf.files import read_json

TOKENS, FLAGS, RECORD = "tokens.bin", "flags.bin", "corpus.json"
STARTS_DOCUMENT, UNSCORED = 1, 2


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "batch seq"]
    segment_ids: Int[np.ndarray, "batch seq"]
    loss_mask: Bool[np.ndarray, "batch seq"] | None = None


class CorpusRecord(NamedTuple):
    dtype: str
    largest_id: int
    largest_id_in: str
    has_conversations: bool
    fingerprint: str
    """Of the tokens and their flags."""
    source: str
    """Of the files and the tokenizer that gave them."""
    tokenizer: str

    @classmethod
    def read(cls, folder: Path) -> "CorpusRecord":
        try:
            return cls(**read_json(folder / RECORD))
        except TypeError as error:
            raise InputError(f"{folder / RECORD} does not describe a corpus") from error


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """All documents end to end."""

    tokens: Int[np.ndarray, " tokens"]
    flags: UInt8[np.ndarray, " tokens"]
    keeps_documents_whole: bool = False
    """An answer is of no use without its question, so rows of chat data end with a conversation."""
    largest_id: int = 2**31 - 1
    """As recorded, and checked against the vocabulary. A compiled step cannot refuse an id."""

    @classmethod
    def mapped(cls, folder: Path) -> "Corpus":
        """Only the rows that are asked for get read."""
        record = CorpusRecord.read(folder)
        sizes = [(folder / name).stat().st_size for name in (TOKENS, FLAGS)]
        require(
            0 < sizes[0] == sizes[1] * np.dtype(record.dtype).itemsize, f"{folder} is cut short"
        )
        tokens = np.memmap(folder / TOKENS, record.dtype, "r")
        flags = np.memmap(folder / FLAGS, np.uint8, "r")
        return cls(tokens, flags, record.has_conversations, record.largest_id)

    def __len__(self) -> int:
        return len(self.tokens)

    def split(self, config: DataConfig) -> tuple["Corpus", "Corpus | None"]:
        """The training part, and the held-out end."""
        if not config.held_out:
            return self, None
        cut = len(self) - min(max(int(len(self) * config.held_out), 2), config.max_held_out_tokens)
        if self.keeps_documents_whole:
            cut = self._last_start(max(cut - config.max_held_out_tokens, 0), cut, default=cut)
        require(
            cut >= 2,
            f"{config.path} has {len(self)} tokens: too few to hold some out; set data.held_out=0",
        )
        train, held_out = (
            dataclasses.replace(self, tokens=self.tokens[part], flags=self.flags[part])
            for part in (slice(cut), slice(cut, None))
        )
        return train, held_out

    def shuffled_batch(
        self, step: int, rows: int, length: int, seed: int, part: slice = slice(None)
    ) -> Batch:
        """`part` of a step's rows: a function of the step alone, so a resumed run sees the same.

        Each epoch shuffles the rows. It cuts plain text, as a ring, at a new offset.
        """
        whole = _packed_rows(self, length) if self.keeps_documents_whole else None
        rows_per_epoch = -(-len(self) // length) if whole is None else len(whole)
        bounds = []
        for row in range(step * rows, (step + 1) * rows)[part]:
            epoch, place = divmod(row, rows_per_epoch)
            offset, order = _shuffle(seed, epoch, rows_per_epoch, length)
            start = offset + length * order[place]
            bounds.append((start, start + length) if whole is None else whole[order[place]])
        return self._batch(np.array(bounds), length)

    def batches_in_order(self, rows: int, length: int, limit: int | None = None) -> Iterator[Batch]:
        """Consecutive rows, at most `limit` of them. The last batch ends in padding."""
        if self.keeps_documents_whole:
            bounds = _packed_rows(self, length)[:limit]
        else:
            starts = np.arange(0, len(self), length)[:limit]
            bounds = np.stack([starts, np.minimum(starts + length, len(self))], axis=1)
        rows = min(rows, len(bounds))
        for first in range(0, len(bounds), rows):
            own = bounds[first : first + rows]
            yield self._batch(np.pad(own, ((0, rows - len(own)), (0, 0))), length)

    def first_question(self, limit: int) -> Int[np.ndarray, " tokens"]:
        """The tokens before the first target, or `limit` of them."""
        targets = np.flatnonzero(self.flags[1:limit] & UNSCORED == 0)
        return self.tokens[: 1 + targets[0] if targets.size else limit]

    def _batch(self, bounds: Int[np.ndarray, "rows 2"], length: int) -> Batch:
        index = bounds[:, :1] + np.arange(length)
        real, flags = index < bounds[:, 1:], np.asarray(self.flags[index % len(self)])
        segment_ids = 1 + np.cumsum(flags & STARTS_DOCUMENT, axis=1, dtype=np.int32)
        tokens = np.asarray(self.tokens[index % len(self)])
        require_ids(f"the token ids in the corpus's {TOKENS}", tokens, self.largest_id + 1)
        return Batch(tokens.astype(np.int32) * real, segment_ids * real, flags & UNSCORED == 0)

    def _last_start(self, first: int, last: int, default: int) -> int:
        starts = np.flatnonzero(self.flags[first : last + 1] & STARTS_DOCUMENT)
        return first + int(starts[-1]) if starts.size else default


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, rows: int, length: int) -> tuple[int, np.ndarray]:
    # NumPy promises that this generator's stream never changes between releases.
    random = np.random.RandomState([seed, epoch])
    return random.randint(length), random.permutation(rows)


@functools.lru_cache(maxsize=2)
def _packed_rows(corpus: Corpus, length: int) -> Int[np.ndarray, "rows 2"]:
    """Each row takes the next documents that fit. One longer than a row goes on in the next."""
    cuts = [0]
    while cuts[-1] + length < len(corpus):
        cuts.append(corpus._last_start(cuts[-1] + 1, cuts[-1] + length, default=cuts[-1] + length))
    if inside := np.count_nonzero(corpus.flags[cuts[1:]] & STARTS_DOCUMENT == 0):
        logging.getLogger(__name__).warning(
            "%d rows start inside a conversation longer than train.seq_len=%d", inside, length
        )
    rows = zip(cuts, [*cuts[1:], len(corpus)], strict=True)
    # A row that is all prompt would use up a step and teach nothing.
    scored = [(start, stop) for start, stop in rows if not corpus.flags[start + 1 : stop].all()]
    return np.array(scored or [(0, min(length, len(corpus)))])
