"""Tokenizes a document of any length in pieces, which give the tokens of the whole."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.data.tokenizer import Tokenizer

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
            cut, context = _find_cut(text, start, tokenizer)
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


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, str]:
    """A place near the piece's end that no token spans, and the text that leads up to it."""
    end = start + PIECE_CHARACTERS
    near = max(end - CONTEXT_CHARACTERS, start + 1)
    first = max(near - CONTEXT_CHARACTERS, start)
    words = [match.end() for match in re.compile(r"\w(?=\s)").finditer(text, near, end)]
    (whole,) = tokenizer.encode([text[first : end + CONTEXT_CHARACTERS]], marked=False)
    for cut in (*words[::-1], *range(end, near, -1)):
        if _starts_with(whole, tokenizer.encode([text[first:cut]], marked=False)[0]):
            return cut, text[first:cut]
    return end, text[first:end]


def _starts_with(ids: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(ids[: len(start)], start)
