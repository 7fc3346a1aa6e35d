"""The device that a program is being traced for, which need not be present."""

import contextlib
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import backend


class Generation(NamedTuple):
    kinds: str
    """A pattern for its data-centre GPUs' names."""
    compute_capability: str
    cores: int
    """Multiprocessors of the usual model."""


GPUS = {
    "ampere": Generation(r"\bA(100|800)\b", "8.0", 108),
    "hopper": Generation(r"\bG?H(100|200|800|20)\b", "9.0", 132),
    "blackwell": Generation(r"\bG?B(100|200|300)\b", "10.0", 148),
}


def current_device() -> Any:
    return jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]


def architecture() -> str:
    """Of the mesh's device, or the default one: "cpu", "tpu", a key of `GPUS`, or "other"."""
    device = current_device()
    if device.platform in ("cpu", "tpu"):
        return device.platform
    return next(
        (name for name, x in GPUS.items() if re.search(x.kinds, device.device_kind)), "other"
    )


def device_class() -> str:
    """Which of our own kernels the device runs: "tpu", "gpu" (Hopper), or "cpu" or "other"."""
    name = architecture()
    return {"hopper": "gpu", "ampere": "other", "blackwell": "other"}.get(name, name)


def is_absent() -> bool:
    return jax.devices()[0].device_kind != current_device().device_kind


def posing_as_the_default() -> contextlib.AbstractContextManager[Any]:
    """Libraries' kernels ask the default device about itself. An absent GPU answers instead."""
    stack, gpu = contextlib.ExitStack(), GPUS.get(architecture())
    if gpu and is_absent():
        from unittest.mock import patch

        absent = _Absent(
            platform="gpu",
            device_kind=current_device().device_kind,
            compute_capability=gpu.compute_capability,
            core_count=gpu.cores,
        )
        stack.enter_context(patch.object(backend, "get_default_device", lambda: absent))
        stack.enter_context(patch.object(jax, "devices", lambda *_: [absent]))
    return stack


class _Absent(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]


def widened_for_loop(x: jax.Array) -> jax.Array:
    """For what a scan stacks, or slices under a gradient.

    On a CPU, jax 0.10 rewrites a whole bfloat16 stack at each step, which takes quadratic time.
    """
    return x.astype("float32") if x.dtype == "bfloat16" and device_class() == "cpu" else x


def by_token(function: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
    """`function(x, *others)`, which treats each token alone. The others are like `x`, or scalars.

    On a CPU, jax 0.10 takes several times as long over a sum that has a batch of one.
    """
    if x.ndim < 3 or len(x) > 1 or device_class() != "cpu":
        return function(x, *others)
    return function(x[0], *(y[0] if jnp.ndim(y) == x.ndim else y for y in others))[None]
