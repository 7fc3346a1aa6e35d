"""Runs the Pallas kernels of any operation: on their device, or else interpreted.

The interpreters fill scratch and outputs with NaN, and look for races.
"""

import contextlib
import io
from importlib.util import find_spec
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from moe_jax.bench.tolerance import require_close
from moe_jax.kernels.choice import OFFERS, candidates
from moe_jax.kernels.devices import architecture, device_class

PALLAS = [
    pytest.param(
        "gpu",
        marks=pytest.mark.skipif(
            device_class() != "gpu"
            and (architecture() != "cpu" or jax.__version_info__ < (0, 12, 1)),
            reason="these kernels need Hopper, or jax 0.12.1 to be interpreted on a CPU",
        ),
    ),
    "tpu",
]
TOKAMAX = pytest.param(
    "tokamax", marks=pytest.mark.skipif(not find_spec("tokamax"), reason="needs the cuda extra")
)
ON_GPUS = ("gpu", "tokamax", "cudnn", "ragged_dot_mgpu")


def only_on_its_device(operation, name):
    assert name in OFFERS[operation]
    absent = name not in candidates(operation)
    return pytest.param(name, marks=pytest.mark.skipif(absent, reason="it has no interpreter"))


def dtype_for(back_end):
    return jnp.bfloat16 if back_end in ON_GPUS else jnp.float32


def tolerance_for(back_end):
    return 2e-2 if back_end in ON_GPUS else 2e-5


def assert_agrees(actual, expected, back_end):
    """Element by element, so that one wrong tile of small values would show."""
    require_close(actual, expected, dtype_for(back_end))


def rounded(back_end, tree):
    """In float32, as the reference takes them, and with the values that the back end sees."""
    return cast(cast(tree, dtype_for(back_end)), jnp.float32)


def cast(tree, dtype):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)


@contextlib.contextmanager
def running(back_end, blocks=1):
    """`blocks` share the work of an interpreted GPU kernel."""
    with contextlib.ExitStack() as stack:
        back_end = {"megablox": "tpu", "splash": "tpu"}.get(back_end, back_end)
        if architecture() in ("cpu", "tpu"):
            stack.enter_context(_stand_in(back_end))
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


def _stand_in(back_end):
    """These have no interpreter. Their libraries' XLA forms take the same calls."""
    if back_end == "cudnn":
        real = jax.nn.dot_product_attention
        plain = lambda *a, implementation, **k: real(*a, **k)  # noqa: E731
        return mock.patch.object(jax.nn, "dot_product_attention", plain)
    if back_end != "tokamax":
        return contextlib.nullcontext()
    from tokamax._src.ops.attention.base import DotProductAttention
    from tokamax._src.ops.ragged_dot.base import RaggedDot

    return mock.patch.multiple(
        "tokamax.ops.gpu",
        PallasTritonRaggedDot=lambda config: RaggedDot(),
        PallasTritonFlashAttention=lambda: DotProductAttention(vjp=_flash_backward),
    )


def _flash_backward(residuals, output, doutput, q, k, v, *, mask, logits_scale, **_):
    """From the saved sums and the output, as tokamax's kernels do. Its XLA form recomputes them."""

    def products(q, k, v):
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) * logits_scale
        return logits, jnp.einsum("bqhd,bkhd->bhqk", doutput, v)

    (top, mass), doutput = (x[..., None] for x in residuals), doutput.astype(jnp.float32)
    (logits, dweights), pull_back = jax.vjp(products, *cast((q, k, v), jnp.float32))
    weights = jnp.where(mask.as_array(q.shape[1], k.shape[1]), jnp.exp(logits - top) / mass, 0)
    baseline = jnp.einsum("bqhd,bqhd->bhq", output, doutput)[..., None]
    found = pull_back((weights * (dweights - baseline), weights))
    return dict(zip("qkv", cast(found, q.dtype), strict=True))
