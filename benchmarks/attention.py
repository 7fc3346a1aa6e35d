"""A one-layer DeepSeek-V4 model with ratio-4 attention, forward plus backward, by length.

    python -m benchmarks.attention [--plot docs/images/attention.png]

Each measurement runs in a process of its own, so that peak memory means something.
"""

import argparse
import dataclasses
import resource
import tempfile

import jax
import numpy as np
import torch
from flax import nnx
from transformers import AutoModelForCausalLM, DeepseekV4Config

import moe_jax as mj
from benchmarks.timing import compile_call, describe_machine, in_new_process, median_seconds
from moe_jax.hf import pretrained_config

HEADS, HEAD_DIM, WINDOW, TOP_K, INDEX_HEADS, INDEX_DIM = 16, 128, 128, 128, 8, 64
CONFIG = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "compress_ratios": [4],
    "num_attention_heads": HEADS,
    "head_dim": HEAD_DIM,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "sliding_window": WINDOW,
    "index_topk": TOP_K,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "num_hash_layers": 0,
}
LENGTHS = {
    "moe_jax": (1024, 2048, 4096, 16384, 40960, 65536),
    "transformers": (1024, 2048, 4096),
}


def tokens_of(length):
    return np.random.default_rng(0).integers(0, 256, (1, length))


def make_call(name, folder, length):
    tokens = tokens_of(length)
    if name == "transformers":
        model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.tensor(tokens)
        return lambda: model(ids, labels=ids, use_cache=False).loss.backward(), None

    config = pretrained_config(folder)
    if name != "moe_jax":
        indexer = dataclasses.replace(config.attention.indexer, loss=1.0)
        attention = dataclasses.replace(config.attention, indexer=indexer)
        config = dataclasses.replace(config, attention=attention)
    model = mj.load_pretrained(folder, config=config, remat=False)
    gradient = nnx.value_and_grad(lambda model, tokens: mj.lm_loss(model, tokens)[0])
    return compile_call(gradient, model, tokens)


def measure(name, folder, length):
    """Seconds; MiB by which the calls raise the process's peak; MiB of compiled temporaries."""
    call, temporaries = make_call(name, folder, length)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = median_seconds({name: call}, 3 if length <= 2048 else 1)[name]
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return seconds, peak, temporaries


def side_by_side(folder, length=4096):
    """The limit is one dense product with the FLOPs of the sparse attention's core."""
    flops = 6 * 2 * length * HEADS * HEAD_DIM * (WINDOW + TOP_K)
    square = jax.numpy.ones((round((flops / 2) ** (1 / 3)),) * 2)
    calls = {
        name: make_call(name, folder, length)[0]
        for name in (*LENGTHS, "moe_jax with the indexer loss")
    }
    seconds = median_seconds(calls | {"limit": compile_call(lambda a: a @ a, square)[0]}, 3)
    for name, time in seconds.items():
        print(f"{length} tokens, {name}: {time:.2f} s, {seconds['transformers'] / time:.1f}x")


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for name, rows in results.items():
        seconds, peaks, _ = zip(*rows, strict=True)
        axes[0].loglog(LENGTHS[name], seconds, "o-", label=name)
        axes[1].loglog(LENGTHS[name], peaks, "o-")
    for axis, label in zip(
        axes, ("seconds, forward plus backward", "rise in peak memory, MiB"), strict=True
    ):
        axis.set(xlabel="tokens", ylabel=label)
        axis.grid(alpha=0.3)
    axes[0].legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot")
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(DeepseekV4Config(**CONFIG)).save_pretrained(folder)
        in_new_process(side_by_side, folder)
        results = {name: [] for name in LENGTHS}
        for name, lengths in LENGTHS.items():
            for length in lengths:
                results[name].append(row := in_new_process(measure, name, folder, length))
                compiled = f", temporaries {row[2]:.0f} MiB" if row[2] else ""
                print(
                    f"{name}, {length}: {row[0]:.2f} s, peak +{row[1]:.0f} MiB{compiled}",
                    flush=True,
                )
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
