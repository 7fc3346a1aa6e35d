"""Decoding a real checkpoint, beside memory's limit, transformers and llama.cpp.

    python -m benchmarks.decoding [--dtype float32] [--prompts 1 16] [--quantize int8 int4]
        [--transformers] [--llama-bench PROGRAM FILE.gguf]

The limit is the bytes of weights that a step needs, over the rate of one large float32
matrix-vector product. Those are the experts that the step's tokens chose, and all the rest.
A rate is the difference between a long answer and a short one, so it leaves the prefill out.
"""

import argparse
import json
import os
import subprocess
import textwrap
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax as mj
from benchmarks.timing import compile_call, median_seconds
from moe_jax.data.tokenizing.tokenizer import load_tokenizer

PROMPT, SHORT, LONG = 8, 2, 34
MATRIX = 2**15, 2**12


def bytes_per_step(model, prompts):
    chosen = mj.generate(model, prompts, max_new_tokens=LONG, record=True).selections.experts
    chosen = np.asarray(chosen)[:, PROMPT + SHORT - 1 : -1]
    is_read = np.eye(model.config.router.num_experts, dtype=bool)[chosen].any((0, 3))
    total = 0
    for path, array in jax.tree.leaves_with_path(model):
        name = jax.tree_util.keystr(path)
        if "experts" in name:
            total += array.nbytes * is_read.mean()
        elif "embedding" not in name or model.head is None:
            total += array.nbytes
    return total


def ours(model, prompts, tokens):
    return np.asarray(mj.generate(model, prompts, max_new_tokens=tokens).tokens)


def transformers(source, dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    def generate(prompts, tokens):
        ids = torch.tensor(prompts).long()
        options = {"eos_token_id": None, "max_new_tokens": tokens}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    return generate


def llama_cpp(program, file):
    options = f"-t {os.cpu_count()} -p 0 -n {LONG - SHORT} -r 3 -o json"
    output = subprocess.check_output(
        [program, "-m", file, *options.split()], stderr=subprocess.DEVNULL
    )
    return np.median(json.loads(output)[0]["samples_ts"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--prompts", nargs="+", type=int, default=[1])
    parser.add_argument("--quantize", nargs="+", choices=["int8", "int4"], default=[])
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--llama-bench", nargs=2, metavar=("PROGRAM", "FILE"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    (ids,) = load_tokenizer(args.model).encode([Path(textwrap.__file__).read_text()])
    load = partial(mj.load_pretrained, args.model, dtype=args.dtype)
    models = {name or args.dtype: load(quantize=name) for name in (None, *args.quantize)}
    contenders = {name: partial(ours, model) for name, model in models.items()}
    if args.transformers:
        contenders["transformers"] = transformers(args.model, args.dtype)
    matrix = jnp.ones(MATRIX)
    read_memory, _ = compile_call(jnp.matmul, matrix, jnp.ones(MATRIX[1]))

    print(f"jax {jax.__version__}\n| Prompts | Who | Tokens/s | The limit | Of it | GB/s |")
    for count in args.prompts:
        prompts = ids[: 200 * count].reshape(count, -1)[:, :PROMPT]
        calls = {}
        for name, generate in contenders.items():
            calls |= {(name, n): partial(generate, prompts, n) for n in (SHORT, LONG)}
            calls[name, "memory"] = lambda: [read_memory() for _ in range(8)]
        seconds = median_seconds(calls, args.rounds)
        rate = 8 * matrix.nbytes / np.median([seconds[name, "memory"] for name in contenders])
        speeds = {
            x: count * (LONG - SHORT) / (seconds[x, LONG] - seconds[x, SHORT]) for x in contenders
        }
        if args.llama_bench and count == 1:
            speeds["llama.cpp"] = llama_cpp(*args.llama_bench)
        needed = {name: bytes_per_step(model, prompts) for name, model in models.items()}
        for name, speed in speeds.items():
            limit = count * rate / needed.get(name, needed[args.dtype])
            row = f"{speed:.1f} | {limit:.0f} | {speed / limit:.0%} | {rate / 1e9:.0f}"
            print(f"| {count} | {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
