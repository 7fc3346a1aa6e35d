"""Small pieces that the operations share."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import InputError, require, require_choice

Implementation = Literal[
    "reference", "xla", "gpu", "tpu", "tokamax", "cudnn", "ragged_dot_mgpu", "splash", "megablox"
]
GPU_DTYPES, TPU_DTYPES = ("bfloat16", "float16"), ("bfloat16", "float32")


class UnsupportedError(InputError):
    """An implementation does not take these operands, though another may."""

    def __init__(self, name: str, obstacle: str) -> None:
        super().__init__(f"implementation={name!r} cannot run: {obstacle}")


class Kernel:
    """One operation's fused kernels for one kind of device. Its fields are tile sizes.

    An operation takes one as its `implementation`, in place of a name.
    """

    name: Implementation
    dtypes: tuple[str, ...]

    def require_support(self, obstacle: str | None) -> None:
        if obstacle:
            raise UnsupportedError(self.name, obstacle)

    def require_dtype(self, dtype: Any) -> None:
        if dtype.name not in self.dtypes:
            self.require_support(f"it takes {' or '.join(self.dtypes)}, not {dtype}")


def check_implementation(name: str | None) -> None:
    require_choice("implementation", name, (*get_args(Implementation), None))


def require_floats(**arrays: Any) -> None:
    for name, x in arrays.items():
        require(
            jnp.issubdtype(x.dtype, jnp.floating), f"{name} must be floating-point, got {x.dtype}"
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def largest_tile(length: int, at_most: int, unit: int) -> int:
    """The largest multiple of `unit` that divides `length`, itself such a multiple."""
    sizes = range(unit, max(at_most, unit) + 1, unit)
    return max(size for size in sizes if length % size == 0)


def pad_axis(x: Array, axis: int, size: int, value: float = 0) -> Array:
    """Pads the end of `axis` until it is `size` long."""
    widths = [(0, size - x.shape[axis] if i == axis else 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)


def pad_to_multiples(x: Array, *multiples: int, value: float = 0) -> Array:
    """Pads the ends of the last axes."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    widths = [(0, -size % multiple, 0) for size, multiple in zip(x.shape, multiples, strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)


def trim_to(x: Array, shape: tuple[int, ...]) -> Array:
    return lax.slice(x, (0,) * x.ndim, shape)


def take_rows(source: Array, rows: Array, empty: int = 0) -> Array:
    """An index out of range, -1 too, gives `empty`."""
    return source.at[rows].get(mode="fill", fill_value=empty, wrap_negative_indices=False)


@jax.custom_jvp
def pick(x: Float[Array, "*rows n"], columns: Int[Array, "*rows k"]) -> Float[Array, "*rows k"]:
    """A few columns of each row, and zero for one out of range. The gradient is no scatter-add."""
    fill: Any = {"mode": "fill", "fill_value": 0}
    return jnp.take_along_axis(x, jnp.where(columns < 0, x.shape[-1], columns), axis=-1, **fill)


@pick.defjvp
@standard_promotion()
def _pick_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    is_picked = primals[1][..., None] == jnp.arange(primals[0].shape[-1])
    return pick(*primals), jnp.where(is_picked, tangents[0][..., None, :], 0).sum(-1)


def sum_rows(source: Array, rows: Int[Array, "items k"]) -> Array:
    """Unlike a scatter-add, a gather needs no atomic adds, and its sum is deterministic."""
    return take_rows(source, rows).sum(1, dtype=jnp.float32).astype(source.dtype)
