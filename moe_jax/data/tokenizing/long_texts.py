"""Tokenizes a document of any length in pieces, which give the tokens of the whole."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.data.tokenizing.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**16
CONTEXT_CHARACTERS = 256
"""How far to each side of a cut the tokenizer is asked. No token is nearly as long."""


class Piece(NamedTuple):
    text: str
    before: str = ""
    """The end of the piece before; empty in the first."""
    is_last: bool = True


def cut_into_pieces(chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    before, text = "", ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start >= PIECE_CHARACTERS + CONTEXT_CHARACTERS:
            cut, context = _find_cut(text, start, before, tokenizer)
            yield Piece(text[start:cut], before, is_last=False)
            before, start = context, cut
        text = text[start:]
    yield Piece(text, before)


def encode_pieces(pieces: Sequence[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """A document ends in any end-of-text token, so that a model learns to stop."""
    (opening, closing), end = tokenizer.marks, tokenizer.end_of_text
    # Tokenized after what precedes it, a piece gets no leading space or other mark of a start.
    contexts = iter(tokenizer.encode([p.before for p in pieces if p.before], marked=False))
    joined = tokenizer.encode([piece.before + piece.text for piece in pieces], marked=False)
    for piece, ids in zip(pieces, joined, strict=True):
        if not piece.before:
            ids = np.concatenate([opening, ids])
        elif _starts_with(ids, context := next(contexts)):
            ids = ids[len(context) :]
        else:  # A token spans the cut, and dropping it would lose the piece's first letters.
            (ids,) = tokenizer.encode([piece.text], marked=False)
        if piece.is_last:
            ids = np.concatenate([ids, closing])
            if end is not None and ids[-1:].tolist() != [end]:
                ids = np.append(ids, np.int32(end))
        yield ids


def _find_cut(text: str, start: int, before: str, tokenizer: Tokenizer) -> tuple[int, str]:
    """A place near the piece's end that no token spans, and the text that leads up to it."""
    end = start + PIECE_CHARACTERS
    near, far = end - CONTEXT_CHARACTERS, end + CONTEXT_CHARACTERS

    def is_clean(first: int, cut: int) -> bool:
        return _starts_with(*tokenizer.encode([text[first:far], text[first:cut]], marked=False))

    for word in reversed(list(re.compile(r"\w(?=\W)").finditer(text, near, end))):
        if is_clean(first := word.end() - CONTEXT_CHARACTERS, word.end()):
            return word.end(), text[first : word.end()]
    # In a run of one letter, a token's place depends on where the run began.
    starts = tokenizer.encode_with_offsets(before + text[start:far])[1] + start - len(before)
    for cut in starts[(near < starts) & (starts <= end)][:-5:-1].tolist():
        for first in range(cut - CONTEXT_CHARACTERS, cut):
            if is_clean(first, cut):
                return cut, text[first:cut]
    return end, text[near:end]


def _starts_with(ids: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(ids[: len(start)], start)
