"""Timing that the benchmarks share."""

import multiprocessing
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax


def compile_call(function, *args):
    """Returns a call that blocks until it is done, and its temporaries in MiB."""
    compiled = jax.jit(function).lower(*args).compile()
    temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return lambda *new: jax.block_until_ready(compiled(*(new or args))), temporaries


def median_seconds(calls, rounds):
    """Times the calls in turn, so that a busy moment of the machine slows them all."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            time.sleep(0.02)  # Lets the last contender's threads stop spinning.
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def describe_machine():
    import torch
    import transformers

    return (
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {torch.get_num_threads()} threads),"
        f" jax {jax.__version__}, torch {torch.__version__},"
        f" transformers {transformers.__version__}"
    )
