"""The byte that a corpus keeps beside each token, and searches among those bytes."""

from typing import Any

import numpy as np

STARTS_DOCUMENT, UNSCORED, SAME_RECORD = 1, 2, 4
"""A target has none. `SAME_RECORD` is on the start of a conversation's later samples."""
BLOCK = 2**20
"""The most flags that are read at once."""


def starts_conversation(flags: Any) -> Any:
    return flags & (STARTS_DOCUMENT | UNSCORED) == STARTS_DOCUMENT | UNSCORED


def next_start(flags: Any, position: int, unless: int = 0) -> int:
    """The first start of a document from `position` on that lacks the flag `unless`; or the end."""
    size = 2**10
    while position < len(flags):
        if (found := _starts(flags[position : position + size], unless)).size:
            return position + int(found[0])
        position, size = position + size, min(2 * size, BLOCK)
    return len(flags)


def last_start(flags: Any, position: int, unless: int = 0, *, floor: int = 0) -> int:
    """The last such start up to `position`; or `floor`, below which nothing is read."""
    stop, size = position + 1, 2**10
    while stop > floor:
        first = max(stop - size, floor)
        if (found := _starts(flags[first:stop], unless)).size:
            return first + int(found[-1])
        stop, size = first, min(2 * size, BLOCK)
    return floor


def _starts(flags: np.ndarray, unless: int) -> np.ndarray:
    return np.flatnonzero(flags & (STARTS_DOCUMENT | unless) == STARTS_DOCUMENT)
