"""Runs the Pallas kernels of any operation: on their device, or else interpreted.

The interpreters fill scratch and outputs with NaN, and look for races.
"""

import contextlib
import io
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from moe_jax.kernels.devices import device_class

PALLAS = [
    pytest.param(
        "gpu",
        marks=pytest.mark.skipif(
            device_class() != "gpu" and jax.__version_info__ < (0, 12, 1),
            reason="interpreting these kernels needs jax 0.12.1",
        ),
    ),
    "tpu",
]


def dtype_for(back_end):
    return jnp.bfloat16 if back_end == "gpu" else jnp.float32


def tolerance_for(back_end):
    return 2e-2 if back_end == "gpu" else 2e-5


def rounded(back_end, tree):
    """In float32, as the reference takes them, and with the values that the back end sees."""
    return cast(cast(tree, dtype_for(back_end)), jnp.float32)


def cast(tree, dtype):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)


@contextlib.contextmanager
def running(back_end, blocks=1):
    """`blocks` share the work of an interpreted GPU kernel."""
    with contextlib.ExitStack() as stack:
        if back_end == device_class() or back_end not in ("gpu", "tpu"):
            yield
            return
        if back_end == "gpu":
            from jax.experimental.pallas import mosaic_gpu as plgpu

            mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
            count = "moe_jax.kernels.hopper.blocks.count_blocks"
            stack.enter_context(mock.patch(count, lambda items: min(items, blocks)))
        else:
            mode = pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
        stack.enter_context(mode)
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield
        jax.effects_barrier()
        assert "race" not in printed.getvalue().lower()  # Before jax 0.12, a race only prints.
