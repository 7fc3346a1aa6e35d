"""Text to token ids and back: raw bytes, or a Hugging Face tokenizer with its chat template."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from moe_jax.data.chat import ChatTemplate, spoken_tokens
from moe_jax.data.records import Conversation, Text
from moe_jax.errors import InputError, require
from moe_jax.hf.files import parse_json
from moe_jax.hf.origin import TOKENIZER_FILES, Files, read_files


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    files: Files = dataclasses.field(default_factory=dict, repr=False)
    """As a checkpoint has them. Without a tokenizer.json, ids are UTF-8 bytes."""

    @functools.cached_property
    def model(self) -> tokenizers.Tokenizer | None:
        if "tokenizer.json" not in self.files:
            return None
        try:
            model = tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"tokenizer.json is not a tokenizer: {error}") from error
        # Some files switch these on, which would cut every document short.
        model.no_truncation()
        model.no_padding()
        return model

    @property
    def vocab_size(self) -> int:
        return 256 if self.model is None else max(self.model.get_vocab().values()) + 1

    @functools.cached_property
    def end_of_text(self) -> int | None:
        end = self._special_tokens.get("eos_token")
        return self.model.token_to_id(end) if self.model and end else None

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """End-of-text, and whatever else ends a chat model's turn."""
        listed = self._json("generation_config.json").get("eos_token_id")
        ids = [self.end_of_text, *(listed if isinstance(listed, list) else [listed])]
        return sorted({token for token in ids if token is not None})

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        source: Any = self.files.get("chat_template.jinja", b"").decode("utf-8-sig", "replace")
        for name in ("chat_template.json", "tokenizer_config.json"):
            source = source or self._json(name).get("chat_template")
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        sources = {entry["name"]: entry["template"] for entry in named}
        require(
            sources.get("default"),
            "the tokenizer has no chat template; give one in data.chat_template",
        )
        return ChatTemplate(sources, self._special_tokens)

    def vocabulary_digest(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return hashlib.sha256(self.exported_files()["tokenizer.json"]).hexdigest()

    def encode(self, texts: Sequence[str], *, marked: bool = True) -> list[np.ndarray]:
        """`marked` adds whatever the tokenizer puts around a text, such as a start token."""
        if self.model is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.model.encode_batch_fast(list(texts), add_special_tokens=marked)
        return [np.array(text.ids, np.int32) for text in encodings]

    def encode_documents(self, pieces: Sequence[Text]) -> list[np.ndarray]:
        """A document ends in any end-of-text token, so that a model learns to stop."""
        opening, closing = self._marks
        contexts = self.encode([piece.before for piece in pieces], marked=False)
        joined = self.encode([piece.before + piece.text for piece in pieces], marked=False)
        encoded = []
        for piece, context, ids in zip(pieces, contexts, joined, strict=True):
            ids = ids[len(context) :] if piece.before else np.concatenate([opening, ids])
            if piece.is_last:
                ids = np.concatenate([ids, closing])
                if self.end_of_text is not None and ids[-1:].tolist() != [self.end_of_text]:
                    ids = np.append(ids, np.int32(self.end_of_text))
            encoded.append(ids)
        return encoded

    def encode_conversation(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The template's tokens, and which are the assistant's."""
        text = self.chat_template.render(conversation)
        if self.model is None:
            ids = np.frombuffer(text.encode(), np.uint8)
            starts = np.cumsum(ids & 0xC0 != 0x80) - 1
            ends = starts + 1
        else:
            encoding = self.model.encode(text, add_special_tokens=False)
            ids = np.array(encoding.ids, np.int32)
            starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
        is_stop, is_special = np.isin(ids, self.stop_tokens), np.isin(ids, self._special_ids)
        turns = self.chat_template.assistant_turns(conversation, text)
        spoken = spoken_tokens(turns, starts, ends, is_stop, is_special)
        if spoken[-1:].any() and not (is_stop | is_special)[-1] and self.end_of_text is not None:
            # Some templates close a turn only by opening the next.
            return np.append(ids, np.int32(self.end_of_text)), np.append(spoken, True)
        return ids, spoken

    def decode(self, ids: Sequence[int]) -> str:
        if self.model is None:
            return bytes(i if i < 256 else 0xFF for i in ids).decode(errors="replace")
        return self.model.decode(list(ids))

    def exported_files(self) -> dict[str, bytes]:
        """Enough for transformers, even where ids are bytes."""
        files = {"tokenizer_config.json": b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n'}
        if self.model is None:
            vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
            model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
            model.decoder = tokenizers.decoders.ByteFallback()
            files["tokenizer.json"] = model.to_str().encode()
        return files | dict(self.files)

    @functools.cached_property
    def _marks(self) -> list[np.ndarray]:
        """The ids that `marked` adds before and after a text."""
        if self.model is None:
            return [np.zeros(0, np.uint8)] * 2
        sample = self.model.encode("a")
        ids = np.array(sample.ids, np.int32)
        own = np.flatnonzero(np.logical_not(sample.special_tokens_mask))
        return np.split(ids, [own[0], own[-1] + 1] if own.size else [len(ids)] * 2)[::2]

    @functools.cached_property
    def _special_ids(self) -> list[int]:
        added = self.model.get_added_tokens_decoder() if self.model else {}
        return [token for token, how in added.items() if how.special]

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        tokens = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            for key, token in self._json(name).items():
                token = token.get("content") if isinstance(token, dict) else token
                if key.endswith("_token") and isinstance(token, str):
                    tokens[key] = token
        return tokens

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files.get(name, b"{}"), name)


def load_tokenizer(source: str, chat_template: str | None = None) -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, a folder that holds one, or a hub id."""
    files = {}
    if (file := Path(source).expanduser()).is_file() and source != "bytes":
        files = read_files(file.parent, TOKENIZER_FILES) | {"tokenizer.json": file.read_bytes()}
    elif source != "bytes":
        files = read_files(source, TOKENIZER_FILES)
        require("tokenizer.json" in files, f"{source} has no tokenizer.json; set data.tokenizer")
        settings = parse_json(
            read_files(source, ("config.json",)).get("config.json", b"{}"), "config.json"
        )
        if (ends := settings.get("eos_token_id")) is not None:  # As transformers falls back.
            files.setdefault("generation_config.json", json.dumps({"eos_token_id": ends}).encode())
    if chat_template is not None:
        files["chat_template.jinja"] = Path(chat_template).expanduser().read_bytes()
    return Tokenizer(files)
