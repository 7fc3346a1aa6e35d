"""The expert exchange on simulated CPU devices: exactness, memory and traffic.

    python -m benchmarks.sharding [--routing FILE.npz]

The file's array `experts` is [layers, tokens, 8]: a real model's choices among 32 experts.
Simulated devices share the cores, so nothing here is timed.
"""

import argparse

import jax
import numpy as np
from flax import nnx

import moe_jax as mj
from moe_jax.plan.program import collectives


@jax.jit
def output_and_gradients(moe, x, replay=None):
    y, pull_back = jax.vjp(lambda moe, x: moe(x, replay=replay)[0], moe, x)
    return jax.tree.leaves((y, pull_back(x)))


def exactness(routings, devices):
    """The largest difference from a dense loop on one device, over each array's largest value."""

    def layer(**options):
        return mj.MoE(64, 32, mj.RouterConfig(32, 8), rngs=nnx.Rngs(0), **options)

    x = np.random.default_rng(0).standard_normal((32, routings.shape[1] // 32, 64), np.float32)
    reference, moe, worst = layer(implementation="reference"), layer(), 0
    for replay in routings.reshape(-1, *x.shape[:2], 8).astype(np.int32):
        expected = jax.device_get(output_and_gradients(reference, x, replay))
        with jax.set_mesh(mj.make_mesh(expert=devices)):
            found = jax.device_get(output_and_gradients(moe, x, replay))
        errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), found, expected)
        worst = max(worst, *jax.tree.leaves(errors))
    return worst


def cost(devices, experts, k, tokens=2048, d_model=1024, d_expert=512):
    """MiB of compiled temporaries, and rows sent per token in the forward pass."""
    mesh = mj.make_mesh(expert=devices)
    with jax.set_mesh(mesh):
        config = mj.RouterConfig(experts, k)
        moe = jax.eval_shape(lambda: mj.MoE(d_model, d_expert, config, rngs=nnx.Rngs(0)))
        moe = jax.tree.map(lambda w, s: w.update(sharding=s), moe, mj.weight_shardings(moe))
        x = jax.ShapeDtypeStruct((devices, tokens, d_model), "float32", sharding=jax.P("expert"))
        memory = output_and_gradients.lower(moe, x).compile().memory_analysis()
        forward = collectives(jax.make_jaxpr(lambda moe, x: moe(x)[0])(moe, x).jaxpr, mesh.shape)
    sent = sum(row.bytes_sent for row in forward if not row.repeats)
    return memory.temp_size_in_bytes / 2**20, sent / (4 * tokens * d_model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing")
    args = parser.parse_args()
    mj.simulate_devices(32)

    print("| Devices | Experts | K | Temporaries, MiB | Rows sent per token | Of an all-gather's |")
    for devices, experts, k in ((8, 32, 2), (32, 128, 2), (8, 256, 6), (32, 256, 6)):
        memory, rows = cost(devices, experts, k)
        share = rows / (2 * (devices - 1))
        print(f"| {devices} | {experts} | {k} | {memory:.0f} | {rows:.1f} | {share:.2f} |")

    routings = {"every token the same": np.broadcast_to(np.arange(8), (1, 4096, 8))}
    if args.routing:
        routings["real"] = np.load(args.routing)["experts"]
    for name, choices in routings.items():
        for devices in (8, 32):
            print(f"{name}, {devices} devices: off by {exactness(choices, devices):.1e}")


if __name__ == "__main__":
    main()
