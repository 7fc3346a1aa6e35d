"""A tokenizer's folder means what it means to transformers, and no cut changes a text."""

import json
import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from moe_jax.data.tokenizing import long_texts
from moe_jax.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from moe_jax.errors import InputError
from tests.datasets.common import character_tokenizer, load_corpus, write_lines
from tests.train.common import word_tokenizer


def test_tokens_that_only_the_config_adds_are_tokens(tmp_path):
    added = {"103": {"content": "<think>"}, "104": {"content": "</think>"}}
    tokenizer = load_tokenizer(str(character_tokenizer(tmp_path, added_tokens_decoder=added)))
    assert tokenizer.encode(["a<think>b</think>c"])[0].tolist() == [10, 103, 11, 104, 12]
    assert tokenizer.vocab_size == 105


def test_a_checkpoints_model_type_chooses_the_class_even_after_an_export(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert "config.json" not in tokenizer.exported_files()
    for own in (tokenizer, Tokenizer(tokenizer.exported_files())):
        assert (own.encode(["aab"])[0].tolist(), own.end_of_text) == ([0, 2], 3)


def test_a_tokenizer_that_names_no_class_is_not_rebuilt_into_another(tmp_path):
    (word_tokenizer(tmp_path, 9) / "config.json").write_text('{"model_type": "qwen3_moe"}')
    tokenizer = load_tokenizer(str(tmp_path))
    for own in (tokenizer, Tokenizer(tokenizer.exported_files())):
        assert own.encode(["w5 w7"])[0].tolist() == [5, 7]


def test_a_tokenizers_settings_name_no_code_and_no_file_elsewhere(tmp_path):
    other = word_tokenizer(tmp_path / "other", 9) / "tokenizer.json"
    settings = {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}, "tokenizer_class": "Own"}
    settings |= {"tokenizer_file": str(other), "fast_tokenizer_files": [str(other)]}
    folder = character_tokenizer(tmp_path / "tokenizer", **settings)
    (folder / "own.py").write_text("raise SystemExit('ran')")
    assert load_tokenizer(str(folder)).encode(["ab"])[0].tolist() == [10, 11]


def test_a_broken_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match=r"tokenizer\.json.* cannot be read"):
        load_tokenizer(str(tmp_path)).encode(["a"])


def test_a_tokenizer_keeps_large_ids_and_whole_documents(tmp_path):
    tokenizer = load_tokenizer(str(word_tokenizer(tmp_path / "tokenizer")))
    file = write_lines(tmp_path / "a.jsonl", ["w69999 w5 w6", "w7 w1"])
    assert load_corpus(file, tokenizer, 70_000)[0].tokens.tolist() == [69999, 5, 6, 1, 7, 1]
    with pytest.raises(InputError, match="token id 69999, outside the model's vocabulary"):
        load_corpus(file, tokenizer, 69_999)


def letters(alphabet):
    return "".join(random.Random(0).choices(alphabet, k=4000))


@pytest.mark.parametrize("like_sentencepiece", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        letters("ACGT"),
        letters("中文字符测试，"),  # noqa: RUF001
        letters(["one", " two", "\n", "  ", ".", " é", "123", "<|end|>"])[:9000],
        letters(["one\n", "two\n"])[:4000],
        "a" * 4000,
    ],
    ids=["ACGT", "Chinese", "words", "a word a line", "one letter"],
)
def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(
    text, like_sentencepiece, tmp_path, monkeypatch
):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 601)
    model = tokenizers.Tokenizer(models.BPE())
    if like_sentencepiece:
        model.normalizer = normalizers.Prepend("▁")
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200, max_token_length=12, special_tokens=["<|end|>"], show_progress=False
    )
    model.train_from_iterator([text], trainer)
    tokenizer = Tokenizer({"tokenizer.json": model.to_str().encode()})
    (tmp_path / "a.txt").write_text(text, "utf-8")
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    for name in ("a.txt", "a.jsonl"):
        corpus, _ = load_corpus(tmp_path / name, tokenizer)
        assert corpus.tokens.tolist() == model.encode(text).ids
        assert corpus.flags.nonzero()[0].tolist() == [0]
