"""Small pieces that the operations share."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.errors import require_choice

Implementation = Literal["reference", "xla", "gpu", "tpu"]


def check_implementation(name: str | None, *, has_pallas: bool = True) -> None:
    available = get_args(Implementation) if has_pallas else ("reference", "xla")
    require_choice("implementation", name, (*available, None))


def device_class() -> str:
    """Of the mesh's device, or the default one: "cpu", "tpu", "gpu" (Hopper) or "other"."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    if device.platform in ("cpu", "tpu"):
        return device.platform
    hopper = any(chip in device.device_kind for chip in ("H100", "H200", "H800", "H20"))
    return "gpu" if hopper else "other"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def pad_axis(x: Array, axis: int, size: int, value: float = 0) -> Array:
    """Pads the end of `axis` until it is `size` long."""
    widths = [(0, size - x.shape[axis] if i == axis else 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)
