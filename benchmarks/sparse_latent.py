"""A DSA layer, forward plus backward in float32, beside transformers'; and its memory by length.

    python -m benchmarks.sparse_latent [--length 8192] [--heads 4] [--top-k 2048 256]

A head has DeepSeek-V3.2's widths, and there is one index head for every two, as there. The heads
are few because transformers holds several [heads, length, length] arrays. It gives the indexer no
loss, so ours has none in the timings.
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
import torch
from flax import nnx
from transformers import DeepseekV32Config
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as theirs

import moe_jax as mj
from benchmarks.timing import compile_call, describe_machine

D_MODEL, QUERY_RANK = 512, 256


def our_layer(heads, top_k, loss=0.0):
    indexer = mj.TokenIndexerConfig(num_heads=heads // 2, top_k=top_k, loss=loss)
    config = mj.SparseLatentAttentionConfig(
        num_heads=heads, query_rank=QUERY_RANK, kv_rank=512, indexer=indexer
    )
    return mj.SparseLatentAttention(D_MODEL, config, rngs=nnx.Rngs(0))


@partial(jax.grad, argnums=(0, 1))
def our_gradients(layer, x):
    y, stats = layer(x)
    return (y * y).sum() + stats.aux_loss


def their_gradients(heads, top_k, x, implementation):
    config = DeepseekV32Config(
        hidden_size=D_MODEL,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=QUERY_RANK,
        index_n_heads=heads // 2,
        index_topk=top_k,
        attn_implementation=implementation,
    )
    layer, x = theirs.DeepseekV32Attention(config, 0), torch.tensor(x, requires_grad=True)
    angles = theirs.DeepseekV32RotaryEmbedding(config)(x, torch.arange(x.shape[1])[None])
    mask = theirs.create_compression_mask(
        config=config, inputs_embeds=x, attention_mask=None, cache=None
    )
    return lambda: layer(x, angles, mask)[0].square().sum().backward()


def cpu_seconds(call, rounds):
    """Of all threads, which other programs disturb less than they do the clock."""
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)
    return min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--top-k", type=int, nargs="+", default=[2048, 256])
    parser.add_argument("--peer", choices=("sdpa", "eager"), default="sdpa")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    x = np.random.default_rng(0).standard_normal((1, args.length, D_MODEL), np.float32)
    longer = jax.ShapeDtypeStruct((1, 10 * args.length, D_MODEL), x.dtype)

    print(describe_machine())
    print("| top_k | CPU s | transformers | Speed | MiB, with the loss | At 10x the length |")
    for top_k in args.top_k:
        call, _ = compile_call(our_gradients, our_layer(args.heads, top_k), x)
        ours = cpu_seconds(call, args.rounds)
        peer = cpu_seconds(their_gradients(args.heads, top_k, x, args.peer), args.rounds)
        trained = our_layer(args.heads, top_k, loss=1.0)
        short, long = (compile_call(our_gradients, trained, tokens)[1] for tokens in (x, longer))
        print(
            f"| {top_k} | {ours:.1f} | {peer:.1f} | {peer / ours:.1f}x | {short:.0f}"
            f" | {long / short:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
