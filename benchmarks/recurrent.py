"""Each recurrent layer, forward plus backward in float32, against transformers' layer.

    python -m benchmarks.recurrent [KIND ...] [--cpu-time] [--rounds N]

The widths are Qwen3.5-0.8B's and Granite-4.0-H-350M's. KDA has half of the first's width and 2
heads, as transformers takes over 1 GiB for each.
"""

import argparse
import time

import jax
import numpy as np
import torch
import transformers
from flax import nnx
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import (
    GraniteMoeHybridMambaLayer,
)
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import moe_jax as mj
from benchmarks.timing import compile_call, describe_machine

LENGTH = 4096
LAYERS = {
    "gated_deltanet": (
        mj.GatedDeltaNetConfig(num_heads=16),
        Qwen3_5GatedDeltaNet,
        transformers.Qwen3_5TextConfig(hidden_size=1024, linear_num_value_heads=16),
    ),
    "kda": (
        mj.KDAConfig(num_heads=2),
        KimiLinearDeltaAttention,
        transformers.KimiLinearConfig(hidden_size=512, linear_num_heads=2),
    ),
    "mamba2": (
        mj.Mamba2Config(num_heads=48, value_dim=32),
        GraniteMoeHybridMambaLayer,
        transformers.GraniteMoeHybridConfig(hidden_size=768, mamba_n_heads=48, mamba_d_state=128),
    ),
}


def ours(kind, length):
    config, _, theirs = LAYERS[kind]
    layer = config.build(theirs.hidden_size, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (1, length, theirs.hidden_size))
    return compile_call(jax.grad(lambda layer, x: (layer(x)[0] ** 2).sum(), (0, 1)), layer, x)


def theirs(kind):
    _, module, config = LAYERS[kind]
    layer, x = module(config, 0), torch.randn(1, LENGTH, config.hidden_size, requires_grad=True)
    for name, weight in layer.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # A slow decay, as tiny numbers would slow torch.
            weight.data.fill_(-2)
    return lambda: layer(x).square().sum().backward()


def seconds(call, clock, rounds):
    times = []
    for _ in range(1 + rounds):
        start = clock()
        call()
        times.append(clock() - start)
    return np.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(LAYERS))
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    transformers.logging.set_verbosity_error()
    print(describe_machine())
    for kind in args.kinds:
        (call, short), (_, long) = (ours(kind, length) for length in (LENGTH, 10 * LENGTH))
        own, other = (seconds(x, clock, args.rounds) for x in (call, theirs(kind)))
        print(
            f"{kind}, {LENGTH} tokens: {own:.2f} s, transformers {other:.2f} s, {other / own:.1f}x;"
            f" temporaries {short:.0f} MiB, and {long / short:.1f}x that at ten times the length",
            flush=True,
        )


if __name__ == "__main__":
    main()
