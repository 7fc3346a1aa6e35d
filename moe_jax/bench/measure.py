"""One job, in the worker: its check against the reference, then its times."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.bench.jobs import Job
from moe_jax.bench.peers import TORCH, jax_peer, torch_experts, transformers_step
from moe_jax.bench.problems import Problem
from moe_jax.bench.steps import WholeStep, our_step
from moe_jax.bench.tolerance import WrongResultError, require_close
from moe_jax.errors import InputError, require
from moe_jax.kernels.choice import find_kernel, recording_choices

SAMPLES, SAMPLE_SECONDS = 5, 0.05
Figures = dict[str, Any]


def prepare(job: Job) -> None:
    """Computes the reference, whose time and failures are not the kernel's."""
    if isinstance(job.problem, Problem) and not job.is_peer:
        _expected(job.problem.for_checking(), job.dtype)


def measure(job: Job, *, quick: bool = False) -> Figures:
    """`seconds` is for all passes. Unless `quick`, the forward pass is also timed alone."""
    try:
        return _whole_step(job) if isinstance(job.problem, WholeStep) else _operation(job, quick)
    except InputError as refusal:
        return {"status": "unsupported", "reason": str(refusal)}


def _operation(job: Job, quick: bool) -> Figures:
    problem, figures = job.problem, {} if job.is_peer else _check(job)
    operands = problem.operands(job.dtype)
    if job.implementation == TORCH:
        calls = list(torch_experts(*operands))
    else:
        function = _function(job, problem)
        passes = [function, _with_gradients(function)] if problem.backward_share else [function]
        programs = [jax.jit(x).lower(*operands).compile() for x in passes[-1 if quick else 0 :]]
        calls = [partial(program, *operands) for program in programs]
        if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(calls[-1]())):
            raise WrongResultError("a result at the full size is not finite")
        memory: Any = programs[-1].memory_analysis()
        figures["memory_bytes"] = memory.temp_size_in_bytes + memory.output_size_in_bytes
    *forward, seconds = map(_seconds, calls)
    flops, share = problem.flops / 1e12, problem.backward_share
    figures |= {"seconds": seconds, "tflops": flops * (1 + share) / seconds}
    if forward or not share:
        figures["forward_tflops"] = flops / (*forward, seconds)[0]
    if forward and seconds > forward[0]:
        figures["backward_tflops"] = flops * share / (seconds - forward[0])
    return figures


def _whole_step(job: Job) -> Figures:
    require(job.dtype != "float16", "the trainer computes in float32 or bfloat16")
    step = (transformers_step if job.is_peer else our_step)(job.problem, job.dtype)
    with recording_choices() as choices:
        first = float(step())
    seconds, last = _seconds(step), float(step())
    if not last < first:
        raise WrongResultError(f"the loss on one batch went from {first:.4g} to {last:.4g}")
    return {
        "seconds": seconds,
        "tflops": job.problem.flops / 1e12 / seconds,
        "tokens_per_second": job.problem.tokens / seconds,
        "losses": [first, last],
        "kernels": {operation: sorted(names) for operation, names in choices.items()},
    }


def _function(job: Job, problem: Problem) -> Callable[[Any, Any], Any]:
    if job.is_peer and problem.operation != "dense":
        return jax_peer(job.implementation, problem)
    implementation: Any = job.implementation
    if job.tiles:
        kernel = find_kernel(problem.operation, implementation)
        implementation = dataclasses.replace(kernel, **job.tiles)
    return partial(problem.call, implementation)


def _with_gradients(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def run(floats: Any, integers: Any, cotangent: Any = None) -> Any:
        output, pull_back = jax.vjp(lambda floats: function(floats, integers), floats)
        return output, pull_back(output if cotangent is None else cotangent.astype(output.dtype))[0]

    return run


def _results(problem: Problem, function: Any, operands: Any, dtype: str) -> Any:
    if not problem.backward_share:
        return np.asarray(jax.jit(function)(*operands)), ()
    shape = jax.eval_shape(function, *operands).shape
    cotangent = np.random.default_rng(1).standard_normal(shape, np.float32).astype(dtype)
    return jax.device_get(jax.jit(_with_gradients(function))(*operands, cotangent))


@functools.cache
def _expected(problem: Problem, dtype: str) -> Any:
    floats, integers = problem.operands(dtype)
    floats = jax.tree.map(lambda x: x.astype(jnp.float32), floats)
    with jax.default_matmul_precision("highest"):
        return _results(problem, partial(problem.call, "reference"), (floats, integers), dtype)


def _check(job: Job) -> Figures:
    problem, dtype = job.problem.for_checking(), job.dtype
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        value, gradients = _results(
            problem, _function(job, problem), problem.operands(dtype), dtype
        )
    true_value, true_gradients = _expected(problem, dtype)
    errors = {"value_error": require_close(value, true_value, dtype, "value")}
    if gradients:
        errors["gradient_error"] = require_close(gradients, true_gradients, dtype, "gradient")
    return errors


def _seconds(call: Callable[[], Any]) -> float:
    """The median of some samples, each of enough calls in a row to hide their dispatch."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / calls

    sample(1)
    calls = min(max(round(SAMPLE_SECONDS / sample(1)), 1), 10)
    return statistics.median(sample(calls) for _ in range(SAMPLES))
