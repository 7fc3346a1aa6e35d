"""Every feature through each interface, at shapes drawn from a seed, with the worst line first.

    python -m benchmarks.breadth --seed N [--only PATTERN] [--dtype DTYPE]

A line is timed small and at about ten times the work. Its speed is the peer's or limit's time over
ours, and its growth is that of our time over that of the work. Lines alternate between float32
and bfloat16, and swap in the next run that has them. The lines that compile longest take turns by
the seed, and `--only .` runs them all. A line has the same shapes alone as in a whole run.
"""

import argparse
import gc
import random
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.breadth import commands, files, functions, layers, models
from benchmarks.breadth.case import Draw
from benchmarks.breadth.measure import TOLERANCE, measure
from benchmarks.timing import describe_machine
from moe_jax.cli.caching import keep_compiled_programs

CASES = functions.CASES | layers.CASES | models.CASES | files.CASES | commands.CASES
MOST_GROWTH = 1.1
"""Time in proportion to the work gives 1, and timings differ by a tenth from run to run."""
HEADING = "| Line | dtype | Sizes | ms | Speed, small | Speed, large | Beside | Growth |"


def row(line):
    sizes = f"{line.sizes[0].split()[0]}, {line.sizes[1]}"
    times = ", ".join(f"{1e3 * seconds:,.0f}" for seconds in line.seconds)
    speeds = (f"{speed:.2f}" for speed in line.speeds)
    cells = line.name, line.dtype, sizes, times, *speeds, line.beside, f"{line.growth:.2f}"
    return f"| {' | '.join(cells)} |"


def is_wanted(name, case, seed, pattern):
    if pattern is None:
        return seed % case.turn[1] == case.turn[0]
    return bool(re.search(pattern, name))


def run(cases, seed, pattern=None, dtype=None):
    """The lines, worst first, and the names of the cases that failed."""
    lines, failed = [], []
    for index, (name, case) in enumerate(cases.items()):
        if not is_wanted(name, case, seed, pattern):
            continue
        began, own_dtype = (
            time.perf_counter(),
            dtype or list(TOLERANCE)[(index + seed // case.turn[1]) % 2],
        )
        with tempfile.TemporaryDirectory() as folder:
            draw = Draw(random.Random(f"{seed} {name}"), own_dtype, Path(folder))
            try:
                lines.append(measure(name, case, draw))
                result = row(lines[-1])
            except Exception:
                failed.append(name)
                result = f"{name} failed in {own_dtype}:\n{traceback.format_exc()}"
        shapes = " ".join(f"{key}={value}" for key, value in draw.shapes.items())
        print(f"{result} {shapes} ({time.perf_counter() - began:.0f} s)", file=sys.stderr)
        gc.collect()
    return sorted(lines, key=lambda line: line.margin), failed


def faults_of(lines, failed):
    return {
        "Failed": failed,
        "Behind the peer": [x.name for x in lines if min(x.speeds) < 1 and not x.is_limit],
        "Growing faster than the work": [x.name for x in lines if x.growth > MOST_GROWTH],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--only", metavar="PATTERN", help="A regular expression for the names.")
    parser.add_argument("--dtype", choices=list(TOLERANCE))
    args = parser.parse_args()
    if not any(is_wanted(*case, args.seed, args.only) for case in CASES.items()):
        parser.error(f"--only matches none of {', '.join(CASES)}")
    torch.set_flush_denormal(True)  # As XLA does. Tiny numbers would slow torch.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    keep_compiled_programs()

    lines, failed = run(CASES, args.seed, args.only, args.dtype)
    print(describe_machine(), "", HEADING, "|---" * 8 + "|", *map(row, lines), "", sep="\n")
    faults = faults_of(lines, failed)
    for fault, names in faults.items():
        print(f"{fault}: {', '.join(names) or 'none'}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
