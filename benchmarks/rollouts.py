"""Rollouts of uneven lengths, beside a batch that stays full: python -m benchmarks.rollouts

Answers end at lengths drawn from a seed. They are given as limits, which the scheduler uses only
as it would a stop token: to end a row.
"""

import argparse
import time

import jax
import numpy as np
from flax import nnx

import moe_jax as mj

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
    parser.add_argument("--batch-size", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dtypes = {"dtype": arguments.dtype, "param_dtype": arguments.dtype}
    model, random = (
        mj.Decoder(CONFIG, **dtypes, rngs=nnx.Rngs(0)),
        np.random.default_rng(arguments.seed),
    )
    prompts = random.integers(0, CONFIG.vocab_size, (PROMPTS, PROMPT))
    answers = {
        "uniform": random.integers(SHORTEST, LONGEST + 1, PROMPTS),
        "log-uniform": np.geomspace(SHORTEST, LONGEST, PROMPTS).round().astype(int),
    }
    random.shuffle(answers["log-uniform"])
    options = {"temperature": 1.0, "key": jax.random.key(0)}

    def per_token(prompts, limits, size):
        """In microseconds, with the prompts' reading."""
        start = time.perf_counter()
        output = mj.generate(model, prompts, max_new_tokens=limits, batch_size=size, **options)
        return 1e6 * (time.perf_counter() - start) / int(output.lengths.sum())

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {arguments.dtype}")
    for size in arguments.batch_size:
        per_token(prompts, [LONGEST] + [1] * (PROMPTS - 1), size)  # Compiles.
        for name, limits in answers.items():
            # As many prompts and tokens, which is a little easier: fewer keys are seen on average.
            full = per_token(prompts, int(limits.mean()), size)
            uneven = per_token(prompts, limits, size)
            print(
                f"batch_size={size}, {name} lengths: {uneven:.0f} µs per token, "
                f"and {full:.0f} in a full batch: {uneven / full:.2f}x"
            )


if __name__ == "__main__":
    main()
