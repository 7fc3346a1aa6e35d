"""Turns data files into a stored corpus, holding only a batch of documents at a time."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from moe_jax.data.config import DataConfig
from moe_jax.data.corpus import (
    FLAGS,
    RECORD,
    STARTS_DOCUMENT,
    TOKENS,
    UNSCORED,
    Corpus,
    CorpusRecord,
)
from moe_jax.data.files import find_files
from moe_jax.data.records import Conversation, Text
from moe_jax.data.texts import read_file
from moe_jax.data.tokenizer import Tokenizer
from moe_jax.errors import require

BATCH_CHARACTERS = 2**20
TOKENS_PER_NOTICE = 20_000_000
"""A large corpus takes hours, before the first step."""


def tokenized_folder(config: DataConfig) -> Path | None:
    """`data.path`, if that is a corpus that an earlier run stored."""
    folder = Path(config.path or "").expanduser()
    is_corpus = config.path and (folder / RECORD).exists() and (folder / TOKENS).exists()
    return folder if is_corpus else None


def source_digest(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> str:
    """Of all that decides the tokens. Hashing is far quicker than tokenizing."""
    digest = hashlib.sha256(json.dumps(config.text_key).encode())
    for name, content in sorted(tokenizer.files.items()):
        digest.update(name.encode() + hashlib.sha256(content).digest())
    for file in files:
        with file.open("rb") as stream:
            digest.update(
                file.suffix.encode(errors="replace")
                + hashlib.file_digest(stream, "sha256").digest()
            )
    return digest.hexdigest()


def write_corpus(
    files: list[Path], config: DataConfig, tokenizer: Tokenizer, folder: Path, source: str = ""
) -> None:
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    digests = hashlib.sha256(), hashlib.sha256()
    largest, has_chat, has_target = (0, ""), False, False
    with (folder / TOKENS).open("wb") as tokens_out, (folder / FLAGS).open("wb") as flags_out:
        for number, file in enumerate(files, 1):
            for batch in _batches(read_file(file, config.text_key)):
                ids, flags = map(np.concatenate, zip(*_encode(batch, tokenizer), strict=True))
                parts = ids.astype(dtype).tobytes(), flags.tobytes()
                for part, digest, out in zip(parts, digests, (tokens_out, flags_out), strict=True):
                    digest.update(part)
                    out.write(part)
                largest = max(largest, (int(ids.max(initial=0)), str(file)))
                has_chat |= any(isinstance(item, Conversation) for item in batch)
                has_target |= not flags.all()
                if (done := flags_out.tell()) % TOKENS_PER_NOTICE < len(ids):
                    logging.getLogger(__name__).info(
                        f"Tokenizing file {number:,} of {len(files):,}: {done:,} tokens so far"
                    )
    require(
        has_target, f"{config.path} has nothing to predict: no document is longer than one token"
    )
    fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()
    record = CorpusRecord(
        dtype.str, *largest, has_chat, fingerprint, source, tokenizer.vocabulary_digest()
    )
    (folder / RECORD).write_text(json.dumps(record._asdict(), indent=2) + "\n")
    for name in (TOKENS, FLAGS, RECORD):  # Or a power cut could leave a checkpoint without them.
        with (folder / name).open("r+b") as stream:
            os.fsync(stream.fileno())


def open_corpus(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> Corpus:
    """Refuses a corpus that is not for this model."""
    record = CorpusRecord.read(folder)
    require(
        record.tokenizer == tokenizer.vocabulary_digest(), f"{folder} was made by another tokenizer"
    )
    require(
        record.largest_id < vocab_size,
        f"{record.largest_id_in} has token id {record.largest_id}, outside the model's "
        f"vocabulary of {vocab_size}",
    )
    return Corpus.mapped(folder)


@contextlib.contextmanager
def temporary_corpus(config: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Iterator[Corpus]:
    with tempfile.TemporaryDirectory() as scratch:
        if (folder := tokenized_folder(config)) is None:
            write_corpus(find_files(config.path), config, tokenizer, folder := Path(scratch))
        yield open_corpus(folder, tokenizer, vocab_size)


def _batches(items: Iterable[Text | Conversation]) -> Iterator[list[Text | Conversation]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += 64 + len(item.text if isinstance(item, Text) else str(item.messages))
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(
    batch: list[Text | Conversation], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    texts = iter(tokenizer.encode_documents([item for item in batch if isinstance(item, Text)]))
    for item in batch:
        if isinstance(item, Text):
            ids = next(texts)
            flags = np.zeros(len(ids), np.uint8)
        else:
            ids, spoken = tokenizer.encode_conversation(item)
            require(spoken.any(), f"{item.where}: no answer is left to learn from")
            flags = np.where(spoken, 0, UNSCORED).astype(np.uint8)
        if isinstance(item, Conversation) or not item.before:
            flags[:1] |= STARTS_DOCUMENT
        yield ids, flags
