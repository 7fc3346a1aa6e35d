"""Conversations, Parquet, and corpora that are never whole in memory."""

import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

from moe_jax.data import texts
from moe_jax.data.config import DataConfig
from moe_jax.data.corpus import UNSCORED, Corpus
from moe_jax.data.records import Conversation
from moe_jax.data.tokenizer import Tokenizer, load_tokenizer
from moe_jax.data.tokenizing import temporary_corpus
from tests.datasets.test_data import load_corpus
from tests.train.common import CHAT, MESSAGES, TEXT, chat_tokenizer, refusal

TURNS = (
    "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
THINKS = "{% if loop.last and m.role == 'assistant' %}hmm {% endif %}{{ m.content }}<end>"


def spoken_text(tokenizer):
    ids, spoken = tokenizer.encode_conversation(Conversation("", MESSAGES))
    if tokenizer.model is None:
        return tokenizer.decode(ids[spoken].tolist())
    return tokenizer.model.decode(ids[spoken].tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT, "three é<end>two one<end>"),
        (TURNS.replace("BODY", THINKS), "three é<end>hmm two one<end>"),  # As Qwen3's.
        (TURNS.replace("BODY", "{{ m.content }}"), "three é<user>two one<end>"),  # As GLM's.
    ],
)
def test_only_the_assistants_turns_and_their_ends_are_targets(template, expected, tmp_path):
    assert spoken_text(load_tokenizer(str(chat_tokenizer(tmp_path, template)))) == expected


def test_a_tool_call_is_a_target_to_its_end_and_the_tools_answer_is_not(tmp_path):
    body = THINKS.replace(
        "<end>", "{% for c in m.tool_calls %}<s>{{ c | tojson }}<s>{% endfor %}<end>"
    )
    tokenizer = load_tokenizer(str(chat_tokenizer(tmp_path / "t", TURNS.replace("BODY", body))))
    calls = [
        [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "secret"}]
        for call in ({"a": 1}, {"b": 2})
    ]
    skipped = {"role": "assistant", "content": "wrong", "weight": 0}
    record = {
        "messages": [MESSAGES[0], *calls[0], *calls[1], skipped, *MESSAGES[2:]],
        "tools": "[]",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    corpus = load_corpus(DataConfig(path=str(tmp_path / "a.parquet")), tokenizer, 300)
    targets = tokenizer.model.decode(
        corpus.tokens[corpus.flags == 0].tolist(), skip_special_tokens=False
    )
    assert targets == '<s>{"a": 1}<s><end><s>{"b": 2}<s><end>hmm two one<end>'


def test_rows_without_a_target_are_passed_over():
    corpus = Corpus(
        np.arange(40), np.where(np.arange(40) < 34, UNSCORED, 0), keeps_documents_whole=True
    )
    assert (corpus.shuffled_batch(0, 4, 10, 0).tokens == np.arange(30, 40)).all()


def test_a_template_of_ones_own_works_on_bytes(tmp_path):
    (tmp_path / "t.jinja").write_text(CHAT)
    assert (
        spoken_text(load_tokenizer("bytes", str(tmp_path / "t.jinja")))
        == "three é<end>two one<end>"
    )


def test_conversations_are_packed_whole_from_json_lines_or_parquet(tmp_path):
    tokenizer = load_tokenizer(str(chat_tokenizer(tmp_path / "tokenizer", CHAT)))
    records = [{"messages": MESSAGES[: 2 + 2 * (i % 3 == 0)], "text": "unused"} for i in range(30)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    corpus, other = (
        load_corpus(DataConfig(path=str(tmp_path / name)), tokenizer, 300)
        for name in ("a.jsonl", "a.parquet")
    )
    assert (corpus.tokens.tolist(), corpus.flags.tolist()) == (
        other.tokens.tolist(),
        other.flags.tolist(),
    )
    assert (corpus.tokens == 0).sum() == 30  # One start token each, the template's.

    whole = [tokenizer.encode_conversation(Conversation("", MESSAGES[:n])) for n in (2, 4)]
    whole = {(ids.tobytes(), spoken.tobytes()) for ids, spoken in whole}
    training, held_out = corpus.split(DataConfig(held_out=0.2))
    for batch in (training.shuffled_batch(3, 8, 50, 0), *held_out.batches_in_order(2, 50)):
        assert batch.segment_ids.max() > 1
        for tokens, segments, mask in zip(*batch, strict=True):
            for document in (segments == i for i in set(segments) - {0}):
                assert (tokens[document].tobytes(), mask[document].tobytes()) in whole


@pytest.mark.parametrize(
    ("name", "content", "template", "message"),
    [
        (
            "a.jsonl",
            {"messages": MESSAGES[:1]},
            CHAT,
            "line 1: no message has the role 'assistant'",
        ),
        ("a.jsonl", {"messages": ["hello"]}, CHAT, "line 1: messages must be a list of"),
        ("a.jsonl", {"messages": MESSAGES}, None, "no chat template"),
        (
            "a.jsonl",
            {"messages": MESSAGES},
            "{{ raise_exception('no!') }}",
            "line 1: the chat template refuses it: no!",
        ),
        ("a.jsonl", {"messages": MESSAGES}, "{{ messages.pop() }}", "unsafe"),
        ("a.parquet", {"text": "ab"}, CHAT, "a.parquet cannot be read as Parquet"),
    ],
)
def test_unusable_data_is_named(name, content, template, message, tmp_path):
    (tmp_path / name).write_text(json.dumps(content))
    data = (
        f"data.path={tmp_path / name}",
        f"data.tokenizer={chat_tokenizer(tmp_path / 't', template)}",
    )
    assert message in refusal("train", *data, "--out", tmp_path / "runs" / "run")
    assert not (tmp_path / "runs").exists()


def test_a_long_file_in_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "PIECE_CHARACTERS", 37)
    text = (TEXT + "one two three.\n\n\n  one é") * 3
    (tmp_path / "a.txt").write_text(text)
    like_sentencepiece = tokenizers.Tokenizer(tokenizers.models.BPE())
    like_sentencepiece.normalizer = tokenizers.normalizers.Prepend("▁")
    like_sentencepiece.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    like_sentencepiece.train_from_iterator(
        [text], tokenizers.trainers.BpeTrainer(show_progress=False)
    )
    for tokenizer in (
        load_tokenizer(str(chat_tokenizer(tmp_path / "tokenizer", None))),
        Tokenizer({"tokenizer.json": like_sentencepiece.to_str().encode()}),
    ):
        corpus = load_corpus(DataConfig(path=str(tmp_path / "a.txt")), tokenizer, 300)
        assert corpus.tokens.tolist() == tokenizer.model.encode(text).ids + tokenizer.stop_tokens
        assert np.flatnonzero(corpus.flags).tolist() == [0]

    (tmp_path / "a.txt").write_bytes(TEXT.encode() + b"\xff")
    assert "a.txt, line 13" in refusal(
        "train", f"data.path={tmp_path / 'a.txt'}", "--out", tmp_path / "r"
    )


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.txt", TEXT * 10), ("a.jsonl", json.dumps({"text": TEXT * 10}) + "\n")],
    ids=["text", "lines"],
)
def test_memory_stays_flat_on_a_corpus_ten_times_larger(name, line, tmp_path):
    def peak(repeats):
        (tmp_path / name).write_text(line * repeats)
        tracemalloc.start()
        try:
            with temporary_corpus(
                DataConfig(path=str(tmp_path / name)), Tokenizer(), 256
            ) as corpus:
                corpus.shuffled_batch(0, 8, 1024, 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.2 * peak(800)
