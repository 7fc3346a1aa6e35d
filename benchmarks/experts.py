"""The MoE layer, forward plus backward, beside a dense MLP of equal FLOPs and transformers.

    python -m benchmarks.experts [--routing FILE.npz]

The file's array `experts` is [layers, tokens, 8]: a real model's choices among 32 experts.
Without it, choices are drawn with a similar skew.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moe_jax as mj
from benchmarks.timing import compile_call, describe_machine, median_seconds
from moe_jax.layers.mlp import MLP

D_MODEL, TOP_K = 1024, 8


def skewed_choices(seed, tokens, num_experts):
    random = np.random.default_rng(seed)
    keys = random.gumbel(size=(tokens, num_experts)) + 0.8 * random.normal(size=num_experts)
    return np.argsort(-keys)[:, :TOP_K]


def with_gradients(function, backward):
    def run(module, x, *rest):
        if not backward:
            return function(module, x, *rest)
        y, pull_back = jax.vjp(lambda module, x: function(module, x, *rest), module, x)
        return y, pull_back(x)

    return run


def transformers_experts(x, d_expert, num_experts, backward):
    config = Qwen3MoeConfig(
        hidden_size=D_MODEL,
        moe_intermediate_size=d_expert,
        num_experts=num_experts,
        experts_implementation="grouped_mm",
    )
    dtype = getattr(torch, x.dtype.name)
    module = Qwen3MoeExperts(config).to(dtype)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.03)
    x = torch.randn(x.shape[1:], dtype=dtype, requires_grad=True)
    weights = torch.rand(len(x), TOP_K, dtype=dtype, requires_grad=True)

    def run(experts):
        with torch.set_grad_enabled(backward):
            y = module(x, experts, weights)
        if backward:
            torch.autograd.grad(y, [x, weights, *module.parameters()], x.detach())

    return run


def measure(name, routings, d_expert, num_experts, dtype, rounds, backward=True):
    init = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
    x = jax.random.normal(jax.random.key(0), (1, len(routings[0]), D_MODEL), dtype)
    moe = mj.MoE(D_MODEL, d_expert, mj.RouterConfig(num_experts, TOP_K), **init)
    replays = [jnp.asarray(experts[None], jnp.int32) for experts in routings]
    layer = with_gradients(lambda moe, x, replay: moe(x, replay=replay)[0], backward)
    ours, temporaries = compile_call(layer, moe, x, replays[0])
    mlp = MLP(D_MODEL, TOP_K * d_expert, activation=mj.SwiGLU(), **init)
    dense, _ = compile_call(with_gradients(lambda mlp, x: mlp(x)[0], backward), mlp, x)
    peer = transformers_experts(x, d_expert, num_experts, backward)

    seconds = [
        median_seconds(
            {
                "ours": partial(ours, moe, x, replay),
                "dense": dense,
                "peer": partial(peer, torch.tensor(experts).long()),
            },
            rounds,
        )
        for replay, experts in zip(replays, routings, strict=True)
    ]
    ours, dense, peer = (np.array([s[key] for s in seconds]) for key in ("ours", "dense", "peer"))
    print(
        f"| {name} | {x.dtype} | {1e3 * ours.mean():.1f} | {dense.sum() / ours.sum():.0%}"
        f" | {peer.sum() / ours.sum():.2f}x | {temporaries:.0f} |"
        f"   worst layer: {(dense / ours).min():.0%}, {(peer / ours).min():.2f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.routing:
        real = np.load(args.routing)["experts"][::6, :2048]
    else:
        real = [skewed_choices(seed, 2048, 32) for seed in range(4)]
    fine, decoding = [skewed_choices(0, 2048, 256)], [experts[-8:] for experts in real]

    print(describe_machine())
    print("| Shape | dtype | ms | Speed of dense | Speed of transformers | Temporaries, MiB |")
    for dtype in (jnp.float32, jnp.bfloat16):
        measure("T 2048, f 512, E 32", real, 512, 32, dtype, args.rounds)
        measure("T 2048, f 128, E 256", fine, 128, 256, dtype, args.rounds)
        measure("T 8, f 512, E 32", decoding, 512, 32, dtype, args.rounds)
        measure("T 8, forward only", decoding, 512, 32, dtype, 3 * args.rounds, backward=False)


if __name__ == "__main__":
    main()
