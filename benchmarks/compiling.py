"""Times the start of `moe-jax train`, and compiling a tiny model's gradient on a mesh.

python -m benchmarks.compiling. Each figure is from a new process on one core, with XLA's
optimisations on. It needs Linux, and the `test` extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.timing import in_new_process

MESHES = ["expert=8", "expert=2 context=2 tensor=2 zigzag"]


def seconds_to_first_step(config, scratch):
    """From the command's start until the first step is in the log."""
    run = Path(tempfile.mkdtemp(dir=scratch), "run")
    command = [sys.executable, "-m", "moe_jax.cli", "train", config, "--out", run]
    environment = os.environ | {"XDG_CACHE_HOME": str(Path(scratch, "cache"))}
    log, began = run / "metrics.jsonl", time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while not (log.exists() and log.stat().st_size):
            if process.poll() is not None:
                raise subprocess.CalledProcessError(process.returncode, command)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.kill()
    return seconds


def compile_gradient(name, mesh):
    """The seconds of each stage, and the size of the lowered and the compiled program."""
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    import moe_jax as mj
    from tests.helpers import randomized
    from tests.meshes import test_models as models
    from tests.sharding.common import mesh_of, sharded

    context, axes = mesh_of(mesh)
    with context:
        config = getattr(models, name.upper())
        model = sharded(randomized(lambda rngs: mj.Decoder(config, axes=axes, rngs=rngs)))
        began = time.perf_counter()
        lowered = models.loss_stats_and_gradients.lower(model)
        between = time.perf_counter()
        compiled = lowered.compile()
        seconds = between - began, time.perf_counter() - between
    return *seconds, lowered.as_text().count("stablehlo."), compiled.as_text().count(" fusion(")


def report_starts(configs):
    print(f"{'To the first step':24}{'cold, s':>9}{'warm, s':>9}")
    for config in configs:
        with tempfile.TemporaryDirectory() as scratch:
            cold, warm = (seconds_to_first_step(config, scratch) for _ in range(2))
        print(f"{config:24}{cold:9.1f}{warm:9.1f}", flush=True)


def report_gradients(names, meshes):
    print(f"{'Gradient':44}{'all, s':>8}{'JAX':>7}{'XLA':>7}{'operations':>12}{'fusions':>9}")
    for mesh in meshes:
        for name in names:
            tracing, compiling, operations, fusions = in_new_process(compile_gradient, name, mesh)
            seconds = f"{tracing + compiling:8.1f}{tracing:7.1f}{compiling:7.1f}"
            print(f"{name:7}{mesh:37}{seconds}{operations:12,}{fusions:9,}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="*", default=["default", "v4_tiny", "hybrid_tiny"])
    parser.add_argument("--models", nargs="*", choices=["qwen3", "v4"], default=["qwen3", "v4"])
    parser.add_argument("--meshes", nargs="*", default=MESHES)
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"jax {version('jax')}")
    if args.configs:
        report_starts(args.configs)
    if args.models:
        report_gradients(args.models, args.meshes)


if __name__ == "__main__":
    main()
