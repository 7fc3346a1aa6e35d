"""Small tokenizers and templates, and the data's way through them."""

import json
import string

import numpy as np
import tokenizers

from moe_jax.data.config import DataConfig
from moe_jax.data.corpus import Corpus
from moe_jax.data.omissions import Omissions
from moe_jax.data.records import parse_record
from moe_jax.data.tokenizer import Tokenizer
from moe_jax.data.tokenizing import temporary_corpus

BYTES = Tokenizer()


def template(body="{{ m.content }}", close="<|done|>", first=""):
    return (
        first
        + "{% for m in messages %}<|open|>{{ m.role + '\\n' }}"
        + body
        + close
        + "{% endfor %}"
        "{% if add_generation_prompt %}<|open|>{{ 'assistant\\n' }}{% endif %}"
    )


def character_tokenizer(folder, chat_template=None, special=("<|open|>", "<|done|>"), **settings):
    """One token for each ASCII character. `<|eot|>` ends a text."""
    vocabulary = {character: i for i, character in enumerate(string.printable)}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    model.decoder = tokenizers.decoders.Fuse()
    model.add_special_tokens(["<|eot|>", *special])
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|eot|>"}
    own |= {"chat_template": chat_template} if chat_template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(own | settings))
    return folder


def marked(tokenizer, ids, is_target):
    """The text, with the targets in ⟦ ⟧."""
    edges = 1 + np.flatnonzero(np.diff(is_target))
    parts = zip(np.split(ids, edges), np.split(is_target, edges), strict=True)
    return "".join(
        ("⟦{}⟧" if on[0] else "{}").format(tokenizer.decode(p.tolist())) for p, on in parts
    )


def samples_of(tokenizer, record):
    conversation = parse_record("line 1", record, "text", Omissions())
    return [marked(tokenizer, *sample) for sample in tokenizer.encode_conversation(conversation)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="weather"):
    return {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def write_lines(file, records):
    file.parent.mkdir(exist_ok=True, parents=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def load_corpus(path, tokenizer=BYTES, vocab_size=10**6, **keys):
    """In memory, with its record."""
    config = DataConfig(path=str(path), **keys)
    with temporary_corpus(config, tokenizer, vocab_size) as (corpus, record):
        arrays = {"tokens": np.array(corpus.tokens), "flags": np.array(corpus.flags)}
        return Corpus(**vars(corpus) | arrays), record


def texts_of(corpus, tokenizer=BYTES):
    parts = np.split(corpus.tokens[:], np.flatnonzero(corpus.flags[:] & 1)[1:])
    return [tokenizer.decode(part.tolist()) for part in parts]


def documents(path, **keys):
    return texts_of(load_corpus(path, **keys)[0])
