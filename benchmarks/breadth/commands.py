"""The commands, each a whole process, imports included. Ours find their programs compiled."""

import compileall
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import tokenizers
import transformers

import moe_jax
from benchmarks.breadth import their_commands
from benchmarks.breadth.case import Case, Trial
from benchmarks.breadth.checkpoints import draw_config, save_random
from benchmarks.breadth.files import bytes_in, growing_checkpoints
from benchmarks.tokenizing import records
from moe_jax.train.config.load import load_config
from moe_jax.train.logs.jsonl import Logs
from moe_jax.train.run_folder import RunFolder


def process(draw, result, module, arguments):
    """Runs `arguments(out)` with a new folder, and reads the `result` of it and of the output."""
    with tempfile.TemporaryDirectory(dir=draw.folder) as out:
        command = [sys.executable, "-m", module, *map(str, arguments(Path(out)))]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
        return result(Path(out), done.stdout)


def both_commands(draw, result, ours, theirs, **options):
    compileall.compile_dir(moe_jax.__path__[0], quiet=2)  # As an install does.

    def their_arguments(out):
        return theirs.__name__, json.dumps(options | {"out": out}, default=str)

    peer = partial(process, draw, result, their_commands.__name__, their_arguments)
    return partial(process, draw, result, "moe_jax.cli", ours), {"": peer}


def last_loss(out, printed):
    return float(re.findall(r"loss +(\d+\.\d+)", printed)[-1])


def token_count(out, printed):
    return int(re.findall(r"([\d,]+) tokens are trained on", printed)[0].replace(",", ""))


def write_lines(file, key, texts):
    file.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return file


def add_tokenizer(folder, vocab_size):
    """A byte-level BPE, trained on Python's standard library."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(records(1e6), vocab_size, show_progress=False, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def checkpoint(draw):
    _, folder = save_random(draw, config := draw_config(draw, layers=2))
    add_tokenizer(folder, config.vocab_size)
    return folder


def data(draw):
    add_tokenizer(folder := draw.folder / "tokenizer", draw.size("vocab", 4000, 12000))
    least, keys = draw.size("kilobytes", 500, 1000), (f"data.tokenizer={folder}", "data.held_out=0")

    def trial(scale):
        file = write_lines(draw.folder / f"{scale}.jsonl", "text", records(1e3 * scale * least))
        calls = both_commands(
            draw,
            token_count,
            lambda out: ("data", f"data.path={file}", *keys, "--out", out / "corpus"),
            their_commands.data,
            folder=folder,
            file=file,
        )
        return Trial(*calls, scale, f"{scale * least} kB")

    return trial


def generate(draw):
    folder, batch = checkpoint(draw), draw.size("batch", 2, 8)
    new_tokens, letters = draw.size("new_tokens", 8, 16), draw.size("letters", 40, 100)

    def trial(scale):
        texts = [text[:letters] for text in records(1e6)][:batch] * scale
        file = write_lines(draw.folder / f"{scale}.jsonl", "prompt", texts)
        options = "--prompts", file, "--batch-size", batch, "--max-new-tokens", new_tokens
        calls = both_commands(
            draw,
            lambda out, _: len(their_commands.read_lines(out / "answers.jsonl")),
            lambda out: (
                *("generate", folder, f"train.dtype={draw.dtype}"),
                *(*options, "--out", out / "answers.jsonl"),
            ),
            their_commands.generate,
            folder=folder,
            dtype=draw.dtype,
            file=file,
            batch=batch,
            new_tokens=new_tokens,
        )
        return Trial(*calls, scale, f"{len(texts)} prompts")

    return trial


def on_batches(draw, ours, theirs, **options):
    """`ours(folder, steps, out)` gives the arguments that only this command has."""
    folder, shape = checkpoint(draw), (draw.size("batch", 2, 4), draw.size("seq_len", 64, 128))
    file = write_lines(draw.folder / "texts.jsonl", "text", records(1e5))
    keys = f"data.path={file}", f"train.dtype={draw.dtype}"
    keys += f"train.batch_size={shape[0]}", f"train.seq_len={shape[1]}"
    options |= {"folder": folder, "dtype": draw.dtype, "file": file}

    def trial(scale):
        def arguments(out):
            return *ours(folder, 2 * scale, out), *keys

        calls = both_commands(
            draw, last_loss, arguments, theirs, shape=(2 * scale, *shape), **options
        )
        return Trial(*calls, scale, f"{2 * scale} batches")

    return trial


def evaluate(draw):
    def arguments(folder, steps, out):
        return "eval", folder, "--rows", steps * draw.shapes["batch"]

    return on_batches(draw, arguments, their_commands.evaluate)


def train(draw):
    """LoRA, with a save at the end."""
    rank = draw.size("rank", 4, 16, 4)

    def arguments(folder, steps, out):
        keys = f"steps={steps}", f"lora.rank={rank}", "learning_rate=1e-8", "remat=false"
        keys += "sample_tokens=0", "tensorboard=false"
        model = f"model.pretrained={folder}", "data.held_out=0"
        return "train", "--out", out / "run", *model, *(f"train.{key}" for key in keys)

    return on_batches(draw, arguments, their_commands.train, rank=rank)


def export(draw):
    """A checkpoint, to the other dtype."""
    checkpoint = growing_checkpoints(draw)
    dtype = "float32" if draw.dtype == "bfloat16" else "bfloat16"

    def trial(scale):
        _, folder = checkpoint(scale)
        add_tokenizer(folder, 1000)
        calls = both_commands(
            draw,
            lambda out, _: bytes_in(out),
            lambda out: ("export", folder, "--dtype", dtype, "--out", out / "a"),
            their_commands.export,
            folder=folder,
            dtype=dtype,
        )
        return Trial(*calls, size := bytes_in(folder), f"{size / 2**20:.0f} MiB")

    return trial


def report(draw):
    layers, experts = draw.size("layers", 4, 16), draw.size("experts", 16, 128, 8)
    least = draw.size("steps", 1000, 2000)
    scalars = "cross_entropy", "grad_norm", "learning_rate", "expert_loss"
    by_layer = "overload", "idle_experts", "dropped_share", "entropy"

    def trial(scale):
        keys = f"model.num_layers={layers}", f"model.router.num_experts={experts}"
        keys += f"train.steps={scale * least}", "train.tensorboard=false"
        config, tokenizer = load_config(None, keys)
        (folder := draw.folder / f"run{scale}").mkdir()
        RunFolder(folder).write_record(config, tokenizer, "")
        counts = draw.values.integers(99, size=(layers, experts)).tolist()
        with Logs(RunFolder(folder), config.train, 0) as logs:
            for step in range(scale * least):
                line = {key: draw.values.uniform(1, 2) for key in ("loss", *scalars)}
                line |= {key: draw.values.uniform(1, 2, layers).tolist() for key in by_layer}
                logs.write(step + 1, line, counts, {"tokens_per_second": 1e4})
        calls = both_commands(
            draw,
            lambda out, _: bytes_in(out),
            lambda out: ("report", folder, "--out", out / "page.html"),
            their_commands.report,
            folder=folder,
            charts=len(scalars + by_layer) + 2 + layers,  # With the speed's, and the maps.
        )
        return Trial(*calls, scale, f"{scale * least} steps")

    return trial


def compiled_once(prepare):
    """Both sizes run the same programs, so one small run compiles them."""

    def prepared(draw):
        (trial := prepare(draw))(1).ours()
        return trial

    return prepared


CASES = {
    "command/data": Case(data, is_process=True),
    "command/generate": Case(compiled_once(generate), is_process=True, turn=(0, 4)),
    "command/eval": Case(compiled_once(evaluate), is_process=True, turn=(1, 4)),
    "command/train": Case(compiled_once(train), "peft", is_process=True, turn=(2, 4)),
    "command/export": Case(export, is_process=True, turn=(3, 4)),
    "command/report": Case(report, "json and matplotlib", is_limit=True, is_process=True),
}
