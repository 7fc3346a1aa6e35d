"""Runs the command in this process, on a very small model."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from moe_jax.cli import app
from moe_jax.train.models import trained_model
from moe_jax.train.run_folder import RunFolder

# The commands, here and in child processes, must not write their caches to the user's home.
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["MPLCONFIGDIR"] = str(Path(__file__).parents[2] / ".matplotlib_cache")

STORED = Path(__file__).parents[1] / "data" / "runs"
TEXT = "".join(f"line {i} of a tiny corpus\n" for i in range(12))
TINY = (
    "model.d_model=16",
    "model.num_layers=2",
    "model.d_expert=8",
    "model.attention.head_dim=8",
    "train.steps=6",
    "train.batch_size=4",
    "train.seq_len=24",
    "train.sample_tokens=0",
    "train.tensorboard=false",
)
MESSAGES = [
    {"role": "user", "content": "one two"},
    {"role": "assistant", "content": "three é"},
    {"role": "user", "content": "two"},
    {"role": "assistant", "content": "two one"},
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>"
    "{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1, result.output
    return result.stderr


def metrics(folder, name="metrics.jsonl"):
    lines = (folder / name).read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]  # NaN is no JSON.


def assert_same_run(folder, other):
    for name in ("metrics.jsonl", "load.jsonl"):
        assert (folder / name).read_bytes() == (other / name).read_bytes()
    assert bits(weights(folder)) == bits(weights(other))


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def weights(folder):
    return jax.tree.leaves(trained_model(RunFolder(folder), RunFolder(folder).config()))


def word_tokenizer(folder, size=70_000):
    """Word "wN" is id N, and w1 ends a text. Truncation is on, as some files have it."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "w1"}')
    return folder


def chat_tokenizer(folder, template):
    """Byte-level BPE that puts <s> before a text, and pads with its end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "<end>", "<user>", "<assistant>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, "one two three.\n\n\n  one"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
