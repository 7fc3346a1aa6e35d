"""A tokenized corpus, its splits, and the packed batches cut from it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from moe_jax.data.config import DataConfig
from moe_jax.data.packing.flags import STARTS_DOCUMENT, UNSCORED, last_start
from moe_jax.data.packing.held_out import Excerpt, Spans, complement, draw
from moe_jax.data.packing.sequences import Cuts, count_cuts, pack_sequences
from moe_jax.errors import require, require_ids

FORMAT = 2
"""Format 1 holds out its end, and lets a conversation go on in the next sequence."""

Reseeds = tuple[tuple[int, int], ...]
"""The steps, counted from 0, at which a run took another seed, each with that seed."""


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "batch seq"]
    segment_ids: Int[np.ndarray, "batch seq"]
    loss_mask: Bool[np.ndarray, "batch seq"] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """All documents end to end, in mapped arrays or excerpts of them."""

    tokens: Any
    flags: Any
    has_conversations: bool = False
    """An answer is of no use without its question, so sequences then end where a document does."""
    largest_id: int = 2**31 - 1
    """As recorded, and checked against the vocabulary. A compiled step cannot refuse an id."""
    validation_tokens: int = 0
    """So many at the end are the data's own validation split."""
    stop_tokens: tuple[int, ...] = ()
    """Those with which its answers end."""
    added_tokens: tuple[int, ...] = ()
    """Those of the tokenizer's added tokens that occur."""
    format: int = FORMAT

    def __len__(self) -> int:
        return len(self.tokens)

    def spans(self, config: DataConfig) -> tuple[Spans, Spans]:
        """Where the training split lies, and where the held-out one."""
        size, limit = len(self) - self.validation_tokens, config.max_held_out_tokens
        if not config.held_out:
            return [(0, size)], []
        if self.validation_tokens > limit:
            drawn = draw(self.flags[size:], limit, limit)
            return [(0, size)], [(size + start, size + stop) for start, stop in drawn]
        if self.validation_tokens:
            return [(0, size)], [(size, len(self))]
        wanted = min(max(int(size * config.held_out), 2), limit)
        held_out = draw(self.flags, wanted, limit) if self.format > 1 else self._end(wanted, limit)
        require(
            size - sum(stop - start for start, stop in held_out) >= 2,
            f"{config.path} has {size} tokens: too few to hold some out; set data.held_out=0",
        )
        return complement(held_out, size), held_out

    def split(self, config: DataConfig) -> tuple["Corpus", "Corpus | None"]:
        training, held_out = self.spans(config)
        return self._part(training), self._part(held_out) if held_out else None

    def cuts(self, length: int) -> Cuts:
        return count_cuts(self.flags if self.has_conversations else [], length)

    def require_trainable(self, config: DataConfig, length: int) -> None:
        """For a new run."""
        self.spans(config)
        cuts = self.cuts(length)
        cuts.require_few()
        require(
            self.format > 1 or not cuts.lost,
            f"{cuts}. Set that length, or give the files from which {config.path} was tokenized",
        )

    def sequences_per_epoch(self, length: int) -> int:
        return (
            len(_pack_sequences(self, length))
            if self.has_conversations
            else -(-len(self) // length)
        )

    def shuffled_batch(
        self,
        step: int,
        sequences: int,
        length: int,
        seed: int,
        part: slice = slice(None),
        reseeds: Reseeds = (),
    ) -> Batch:
        """`part` of a step's batch: a function of the step alone, so a resumed run sees the same.

        Each epoch shuffles the sequences. It cuts plain text, as a ring, at a new offset.
        """
        whole = _pack_sequences(self, length) if self.has_conversations else None
        sequences_per_epoch = self.sequences_per_epoch(length)
        seeds = ((0, seed), *((first * sequences, new) for first, new in reseeds))
        bounds = []
        for sequence in range(step * sequences, (step + 1) * sequences)[part]:
            epoch, place = divmod(sequence, sequences_per_epoch)
            offset, order = _shuffle(seeds, epoch, sequences_per_epoch, length)
            start = offset + length * order[place]
            bounds.append((start, start + length) if whole is None else whole[order[place]])
        return self._batch(np.array(bounds), length)

    def batches_in_order(
        self, sequences: int, length: int, limit: int | None = None
    ) -> Iterator[Batch]:
        """Consecutive sequences, at most `limit` of them. The last batch ends in padding."""
        if self.has_conversations:
            bounds = _pack_sequences(self, length)[:limit]
        else:
            starts = np.arange(0, len(self), length)[:limit]
            bounds = np.stack([starts, np.minimum(starts + length, len(self))], axis=1)
        sequences = min(sequences, len(bounds))
        for first in range(0, len(bounds), sequences):
            own = bounds[first : first + sequences]
            yield self._batch(np.pad(own, ((0, sequences - len(own)), (0, 0))), length)

    def first_question(self, limit: int) -> Int[np.ndarray, " tokens"]:
        """The tokens before the first target, or `limit` of them."""
        targets = np.flatnonzero(self.flags[1:limit] & UNSCORED == 0)
        return self.tokens[: 1 + targets[0] if targets.size else limit]

    def _part(self, spans: Spans) -> "Corpus":
        tokens, flags = Excerpt(self.tokens, spans), Excerpt(self.flags, spans, STARTS_DOCUMENT)
        return dataclasses.replace(self, tokens=tokens, flags=flags, validation_tokens=0)

    def _end(self, wanted: int, limit: int) -> Spans:
        cut = max(len(self) - wanted, 0)
        if self.has_conversations:
            start = last_start(self.flags, cut, floor=max(cut - limit, 0))
            cut = start if self.flags[start] & STARTS_DOCUMENT else cut
        return [(cut, len(self))]

    def _batch(self, bounds: Int[np.ndarray, "sequences 2"], length: int) -> Batch:
        index = bounds[:, :1] + np.arange(length)
        real, flags = index < bounds[:, 1:], np.asarray(self.flags[index % len(self)])
        segment_ids = 1 + np.cumsum(flags & STARTS_DOCUMENT, axis=1, dtype=np.int32)
        tokens = np.asarray(self.tokens[index % len(self)])
        require_ids("the corpus's token ids", tokens, self.largest_id + 1)
        return Batch(tokens.astype(np.int32) * real, segment_ids * real, flags & UNSCORED == 0)


@functools.lru_cache(maxsize=2)
def _shuffle(seeds: Reseeds, epoch: int, sequences: int, length: int) -> tuple[int, np.ndarray]:
    """`seeds` counts in sequences. One that comes inside the epoch shuffles only those to come."""
    places = [(first - epoch * sequences, seed) for first, seed in seeds]
    # NumPy promises that this generator's stream never changes between releases.
    random = np.random.RandomState([[seed for place, seed in places if place <= 0][-1], epoch])
    offset, order = random.randint(length), random.permutation(sequences)
    for place, seed in places:
        if 0 < place < sequences:
            order[place:] = np.random.RandomState([seed, epoch, place]).permutation(order[place:])
    return offset, order


@functools.lru_cache(maxsize=2)
def _pack_sequences(corpus: Corpus, length: int) -> Int[np.ndarray, "sequences 2"]:
    return pack_sequences(corpus.flags, length, cuts=corpus.format > 1)
