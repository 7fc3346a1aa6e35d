"""Trains one small model under each way of balancing experts, and plots loss and overload.

    python -m benchmarks.balancing [KEY=VALUE ...] [--plot docs/images/balancing.png]

Runs are kept under --out, so the same command resumes them or only plots again.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from moe_jax.train.config.load import load_config
from moe_jax.train.loop.trainer import train

MODEL = (
    "model.num_layers=2",
    "model.d_expert=64",
    "model.router={num_experts: 16, top_k: 2, score: sigmoid, expert_loss: 0}",
    "train.steps=800",
    "train.eval_every=100",
)
METHODS = {
    "none": (),
    "balance loss": ("model.router.expert_loss=0.01",),
    "bias": ("model.router.bias_update=sign",),
    "quantile bias": ("model.router.bias_update=quantile",),
    "sinkhorn": ("model.router.select=sinkhorn",),
}
SMOOTHING = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/balancing"))
    parser.add_argument("--plot", default="balancing.png")
    args = parser.parse_args()

    figure, (losses, overloads) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    print("| Balancing | Held-out loss | Worst overload, last 100 steps | Idle experts |")
    for name, router in METHODS.items():
        out = args.out / name.replace(" ", "_")
        train(*load_config(None, [*MODEL, *router, *args.overrides]), out)
        log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        evaluations = [(line["step"], line["eval_loss"]) for line in log if "eval_loss" in line]
        worst = np.array([max(line["overload"]) for line in log])
        idle = np.mean([line["idle_experts"] for line in log[-100:]])
        print(
            f"| {name} | {evaluations[-1][1]:.3f} | {worst[-100:].mean():.2f} | {idle:.1f} |",
            flush=True,
        )

        losses.plot(*zip(*evaluations, strict=True), "o-", markersize=3, label=name)
        smooth = np.convolve(worst, np.ones(SMOOTHING) / SMOOTHING, "valid")
        overloads.plot(np.arange(len(smooth)) + SMOOTHING // 2, smooth)
    losses.set(xlabel="step", ylabel="held-out loss, nats per token")
    overloads.set(xlabel="step", ylabel="busiest expert over the mean load")
    losses.legend()
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
