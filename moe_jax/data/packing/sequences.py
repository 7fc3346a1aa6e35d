"""Packs conversations into sequences, and counts what a sequence's end cuts off."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from moe_jax.data.packing.flags import (
    BLOCK,
    STARTS_DOCUMENT,
    last_start,
    next_start,
    starts_conversation,
)
from moe_jax.errors import require

MAX_SHARE_CUT = 0.05


def pack_sequences(flags: Any, length: int, cuts: bool) -> Int[np.ndarray, "sequences 2"]:
    """Each sequence takes the next documents that fit. A longer text goes on in the next one.

    With `cuts`, a longer conversation does not: an answer is of no use without its question.
    """
    edges: list[int] = []
    start = 0
    while start < len(flags):
        window = flags[start : start + length + 1]
        stop = following = start + min(len(window), length)
        if len(window) > length:
            if whole := last_start(window, length):
                stop = following = start + whole
            elif cuts and starts_conversation(window[0]):
                following = next_start(flags, stop)
        # A sequence that is all prompt would use up a step and teach nothing.
        if not window[1 : stop - start].all():
            edges += start, stop
        start = following
    return np.reshape(edges or [0, min(length, len(flags))], (-1, 2))


class Cuts(NamedTuple):
    """What sequences of some length lose of conversations."""

    length: int
    samples: int
    lost_from: Int[np.ndarray, " places"]
    """The targets that lie at each place past the sequence's end, or further."""
    targets: int
    """Of all conversations."""

    @property
    def lost(self) -> int:
        return int(self.lost_from[0])

    def __str__(self) -> str:
        return (
            f"train.seq_len={self.length} cuts {self.samples:,} samples short, which loses "
            f"{self.lost:,} of the conversations' {self.targets:,} targets "
            f"({self.lost / max(self.targets, 1):.1%}); {self.length_that_loses(0)} loses none"
        )

    def length_that_loses(self, share: float) -> int:
        return self.length + int(np.argmax(self.lost_from <= share * self.targets))

    def require_few(self) -> None:
        needed = self.length_that_loses(MAX_SHARE_CUT)
        require(
            needed == self.length,
            f"{self}. Set train.seq_len={needed} or more, to lose at most {MAX_SHARE_CUT:.0%}",
        )


def count_cuts(flags: Any, length: int) -> Cuts:
    counts, samples, targets = np.zeros(1, np.int64), 0, 0
    start, in_conversation, last_cut = 0, False, -1
    for first in range(0, len(flags), BLOCK // 8):
        block = flags[first : first + BLOCK // 8]
        own = np.flatnonzero(block & STARTS_DOCUMENT)
        starts = np.append(start, first + own)
        is_conversation = np.append(in_conversation, starts_conversation(block[own]))
        places = first + np.flatnonzero(block == 0)
        sample = np.searchsorted(starts, places, "right") - 1
        beyond = places - starts[sample] - length
        is_cut = is_conversation[sample] & (beyond >= 0)

        targets += int(is_conversation[sample].sum())
        cut = np.unique(starts[sample[is_cut]])
        samples, last_cut = samples + int((cut > last_cut).sum()), cut.max(initial=last_cut)
        new = np.bincount(beyond[is_cut], minlength=len(counts))
        counts = new + np.pad(counts, (0, len(new) - len(counts)))
        start, in_conversation = starts[-1], is_conversation[-1]
    return Cuts(length, samples, np.append(np.cumsum(counts[::-1])[::-1], 0), targets)
