"""Text to token ids and back: raw bytes, or a Hugging Face tokenizer."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from moe_jax.errors import InputError, require
from moe_jax.hf.files import fetch, read_json


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    model: tokenizers.Tokenizer | None = None
    """None reads UTF-8 bytes."""
    end_of_text: int | None = None

    @property
    def vocab_size(self) -> int:
        return 256 if self.model is None else max(self.model.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.model is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [np.array(text.ids, np.int32) for text in self.model.encode_batch_fast(list(texts))]

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each ends in the end-of-text token, if there is one, so that a model learns to stop."""
        end = self.end_of_text
        return [
            ids if end is None or ids[-1:].tolist() == [end] else np.append(ids, np.int32(end))
            for ids in self.encode(texts)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        if self.model is None:
            return bytes(i if i < 256 else 0xFF for i in ids).decode(errors="replace")
        return self.model.decode(list(ids))


def load_tokenizer(source: str) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder that holds one, or a hub id."""
    if source == "bytes":
        return Tokenizer()
    if not (file := Path(source).expanduser()).is_file():
        file = fetch(source, "tokenizer.json", "tokenizer_config.json") / "tokenizer.json"
    require(file.exists(), f"{source} has no tokenizer.json; set data.tokenizer")
    model = read_tokenizer_file(file)

    settings = file.with_name("tokenizer_config.json")
    end = read_json(settings).get("eos_token") if settings.exists() else None
    end = end["content"] if isinstance(end, dict) else end
    return Tokenizer(model, model.token_to_id(end) if end else None)


def read_tokenizer_file(file: Path) -> tokenizers.Tokenizer:
    try:
        model = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file} is not a tokenizer: {error}") from error
    # Some files switch these on, which would cut every document short.
    model.no_truncation()
    model.no_padding()
    return model
