"""An accelerator that is this CPU, and kernels that misbehave as their names say."""

import dataclasses
import os
import time

import jax

from moe_jax.bench import problems
from moe_jax.bench.jobs import Device
from moe_jax.bench.worker import JobError
from moe_jax.errors import InputError

KIND = "Stand-in GPU"


@dataclasses.dataclass(frozen=True)
class Experts(problems.DenseMatmul):
    operation = "experts"

    def call(self, implementation, floats, integers):
        x, matrix = floats
        match implementation:
            case "wrong-gradient":
                matrix = jax.lax.stop_gradient(matrix)
            case "wrong-value":
                x = x.at[-1].set(0)
            case "crashes":
                os._exit(3)
            case "hangs":
                time.sleep(600)
            case "refuses":
                raise InputError("it takes no such operands")
            case "starved":
                raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return x @ matrix


def device_with(*kernels):
    others = ("dense_attention", "sparse_attention", "indexer")
    return Device("gpu", KIND, {"experts": (*kernels, "xla")} | dict.fromkeys(others, ("xla",)))


class InProcess:
    """A worker for what neither crashes nor hangs."""

    def run(self, function, *args, seconds):
        try:
            return function(*args)
        except Exception as error:
            raise JobError(f"{type(error).__name__}: {error}") from error

    def close(self):
        pass
