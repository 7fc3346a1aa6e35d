"""Rollouts of uneven lengths, beside a batch that stays full: python -m benchmarks.rollouts

Answers end at lengths drawn from a seed. They are given as limits, which the scheduler uses only
as it would a stop token: to end a row.
"""

import argparse
from functools import partial

import jax
import numpy as np
from flax import nnx

import moe_jax as mj
from benchmarks.timing import median_seconds

PROMPTS, PROMPT, SHORTEST, LONGEST = 64, 32, 8, 512
CONFIG = mj.ModelConfig(
    vocab_size=4096,
    d_model=256,
    num_layers=4,
    attention=mj.AttentionConfig(num_heads=4, num_kv_heads=2, head_dim=64),
    router=mj.RouterConfig(32, 4),
    d_expert=128,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, help="By default, generate chooses.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    model, random = mj.Decoder(CONFIG, rngs=nnx.Rngs(0)), np.random.default_rng(arguments.seed)
    prompts = random.integers(0, CONFIG.vocab_size, (PROMPTS, PROMPT))
    lengths = {
        "uniform": random.permutation(np.linspace(SHORTEST, LONGEST, PROMPTS, dtype=int)),
        "log-uniform": random.permutation(np.geomspace(SHORTEST, LONGEST, PROMPTS, dtype=int)),
        "equal": np.full(PROMPTS, (SHORTEST + LONGEST) // 2),
    }
    options = {"temperature": 1.0, "key": jax.random.key(0), "batch_size": arguments.batch_size}
    generate = partial(mj.generate, model, prompts, **options)
    calls = {name: partial(generate, max_new_tokens=each) for name, each in lengths.items()}
    seconds = median_seconds(calls, arguments.rounds)
    per_token = {name: seconds[name] / each.sum() for name, each in lengths.items()}
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {arguments}")
    for name, own in per_token.items():
        print(f"{name} lengths: {1e6 * own:.0f} µs per token, {own / per_token['equal']:.2f}x")


if __name__ == "__main__":
    main()
