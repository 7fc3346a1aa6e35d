"""A real checkpoint beside transformers: a LoRA step and a full gradient.

    python -m benchmarks.pretrained [--model ID] [--dtype float32] [--tasks lora full]
        [--quantize int4]

Each measurement has a process of its own, so that its peak memory, loading included, is its own.
"""

import argparse
import resource
import textwrap
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine, in_new_process, median_seconds
from moe_jax.data.tokenizing.tokenizer import load_tokenizer

SHAPE, RANK = (2, 256), 8


def ours(task, source, dtype, tokens, quantize=None):
    import jax
    from flax import nnx

    import moe_jax as mj
    from moe_jax.data.packing.corpus import Batch
    from moe_jax.train.config import TrainConfig
    from moe_jax.train.step import initial_state, make_step

    model = mj.load_pretrained(source, dtype=dtype, quantize=quantize, remat=False)
    if task == "full":
        gradient = jax.jit(nnx.grad(lambda model: mj.lm_loss(model, tokens)[0]))
        return lambda: jax.block_until_ready(gradient(model))

    lora = mj.LoRAConfig(RANK)
    mj.add_lora(model, lora, rngs=nnx.Rngs(0))
    config = TrainConfig(
        steps=9, batch_size=SHAPE[0], seq_len=SHAPE[1], learning_rate=1e-4, lora=lora, dtype=dtype
    )
    state, step = initial_state(model, config), make_step(config)

    def train():
        nonlocal state
        state, metrics = step(state, Batch(tokens, np.ones_like(tokens)), np.int32(0))
        jax.block_until_ready(metrics)

    return train


def theirs(task, source, dtype, tokens):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model, ids = (
        AutoModelForCausalLM.from_pretrained(source, dtype=dtype),
        torch.tensor(tokens).long(),
    )
    if task == "lora":
        lora = peft.LoraConfig(
            r=RANK,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        model = peft.get_peft_model(model, lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def train():
        model(ids, labels=ids, use_cache=False).loss.backward()
        if task == "lora":
            optimizer.step()
        optimizer.zero_grad()

    return train


def measure(make, task, source, dtype):
    (ids,) = load_tokenizer(source).encode([Path(textwrap.__file__).read_text()])
    call = make(task, source, dtype, ids[: np.prod(SHAPE)].reshape(SHAPE))
    seconds = median_seconds({task: call}, 3)[task]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tasks", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--quantize", choices=["int8", "int4"], help="Then only ours is measured.")
    args = parser.parse_args()
    print(in_new_process(describe_machine))
    if args.quantize:
        print("| Task | Seconds | Peak GiB |")
        for task in [task for task in args.tasks if task != "full"]:
            make = partial(ours, quantize=args.quantize)
            seconds, peak = in_new_process(measure, make, task, args.model, args.dtype)
            print(f"| {task} | {seconds:.2f} | {peak:.2f} |", flush=True)
        return
    print("| Task | Seconds | transformers | Speed | Peak GiB | transformers |")
    for task in args.tasks:
        (seconds, peak), (their_seconds, their_peak) = (
            in_new_process(measure, make, task, args.model, args.dtype) for make in (ours, theirs)
        )
        print(
            f"| {task} | {seconds:.2f} | {their_seconds:.2f} | {their_seconds / seconds:.2f}x"
            f" | {peak:.1f} | {their_peak:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
