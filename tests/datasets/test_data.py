import json

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.data import tokenizing
from moe_jax.data.config import DataConfig
from moe_jax.data.corpus import Corpus
from moe_jax.data.tokenizer import Tokenizer, load_tokenizer
from moe_jax.data.tokenizing import open_corpus, temporary_corpus, write_corpus
from tests.train.common import MESSAGES, refusal, word_tokenizer


def load_corpus(config, tokenizer, vocab_size):
    with temporary_corpus(config, tokenizer, vocab_size) as corpus:
        return Corpus(np.array(corpus.tokens), np.array(corpus.flags), corpus.keeps_documents_whole)


def documents(path):
    corpus = load_corpus(DataConfig(path=str(path)), Tokenizer(), 256)
    parts = np.split(corpus.tokens, np.flatnonzero(corpus.flags)[1:])
    return [part.tobytes().decode() for part in parts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "a.txt: no such file or folder"),
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "a.txt is empty"),
        ("a.txt", b"abc", "too few to hold some out"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: not UTF-8"),
        ("a.jsonl", b'{"text": "ab"}\n\n{"text": \n', "a.jsonl, line 3: not one JSON object"),
        ("a.jsonl", b'{"body": "ab"}\n', "a.jsonl, line 1: no 'text' among ['body']"),
        ("a.jsonl", b'{"text": null}\n', "a.jsonl, line 1: 'text' must be a string"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "a.jsonl, line 1: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n' * 9, "nothing to predict"),
        ("a.json", b'[{"text": "ab"}]', "a.json, line 1: expected an object"),
        ("a.jsonl", b"[" * 100_000, "a.jsonl, line 1: cannot be read"),
        ("a.jsonl", b'{"text": "ab"}\n' + b" " * (2**23 + 1), "line 2: longer than the 8,388,608"),
        (
            "a.jsonl",
            json.dumps({"messages": MESSAGES * 257}).encode(),
            "line 1: 1,028 messages, and a conversation may have 1,024",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_unusable_file_is_named(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert message in refusal("train", f"data.path={tmp_path / name}", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_folder_of_files_as_people_save_them(tmp_path, caplog):
    with pytest.raises(mj.InputError, match="holds no data"):
        documents(tmp_path)
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.TXT").write_bytes("\ufeffé\r\nb\r\n".encode())
    lines = '\ufeff{"text": "c\u2028d", "id": 1}\r\n\r\n{"text": ""}\r\n\ufeff{"text": "ef"}'
    (tmp_path / "sub" / "b.jsonl").write_bytes(lines.encode())
    (tmp_path / ".hidden.txt").write_text("not data")
    (tmp_path / "run").mkdir()
    for name in ("run.json", "metrics.jsonl"):
        (tmp_path / "run" / name).write_text("{}")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG")
    assert documents(tmp_path) == ["é\nb\n", "c\u2028d", "ef"]
    assert "photo.png" in caplog.text


def test_a_tokenizer_keeps_large_ids_and_whole_documents(tmp_path):
    tokenizer = load_tokenizer(str(word_tokenizer(tmp_path / "tokenizer")))
    (tmp_path / "a.jsonl").write_text('{"text": "w69999 w5 w6"}\n{"text": "w7 w1"}\n')
    config = DataConfig(path=str(tmp_path / "a.jsonl"))
    assert load_corpus(config, tokenizer, 70_000).tokens.tolist() == [69999, 5, 6, 1, 7, 1]
    with pytest.raises(mj.InputError, match="token id 69999, outside the model's vocabulary"):
        load_corpus(config, tokenizer, 69_999)


def test_an_id_that_a_stored_corpus_does_not_declare_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("abcd")
    write_corpus([tmp_path / "a.txt"], DataConfig(), Tokenizer(), tmp_path)
    (tmp_path / "tokens.bin").write_bytes(b"ab\xffd")
    with pytest.raises(mj.InputError, match=r"tokens.bin must lie in \[0, 101\), got 255"):
        open_corpus(tmp_path, Tokenizer(), 128).shuffled_batch(0, 1, 4, 0)


def test_tokenizing_a_large_corpus_is_seen(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tokenizing, "TOKENS_PER_NOTICE", 10)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text("sixsix")
    with caplog.at_level("INFO", "moe_jax"):
        documents(tmp_path)
    assert caplog.messages == ["Tokenizing file 2 of 3: 12 tokens so far"]


COUNTING = Corpus(np.arange(100), np.arange(100) % 30 == 0)


def test_an_epoch_covers_the_training_part_once_and_nothing_held_out():
    training, held_out = COUNTING.split(DataConfig(held_out=0.2))
    assert held_out.tokens.tolist() == list(range(80, 100))
    batches = [training.shuffled_batch(step, 5, 8, seed=0) for step in range(4)]
    tokens, segment_ids, _ = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    first, second = tokens.reshape(2, 80)
    assert sorted(first) == sorted(second) == list(range(80))
    assert first.tolist() != second.tolist()
    np.testing.assert_array_equal(np.diff(segment_ids) != 0, tokens[:, 1:] % 30 == 0)


def test_evaluation_reads_each_token_once():
    batches = list(COUNTING.batches_in_order(3, 8))
    assert np.concatenate([t[s != 0] for t, s, _ in batches]).tolist() == list(range(100))
