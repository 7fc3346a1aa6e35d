"""Matmuls with float32 results, arranged so that bfloat16 takes the fast path."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax._compat import cpu_matmul_transposes
from moe_jax.invariance import is_batch_invariant, with_gradient_of
from moe_jax.kernels.autodiff import bilinear
from moe_jax.kernels.common import pad_axis
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.matvec import matvec, suits_matvec
from moe_jax.kernels.quantized import QuantizedMatrix, dequantized
from moe_jax.manual_axes import vary_together


def einsum(spec: str, a: Array, b: Array) -> Array:
    """With a float32 result, which alone makes bfloat16 fast on a CPU."""
    left, right, result = spec.replace("->", ",").split(",")
    if set(left) & set(right) & set(result) and device_class() == "cpu":
        # jax 0.10 compiles some batched bfloat16 matmuls that it then cannot run.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if not is_batch_invariant():
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)
    # Only for a result in this order does einsum keep the tokens, `a`, on the left.
    natural = "".join(sorted(result, key=lambda index: (index not in left, index not in right)))
    y = jnp.einsum(f"{left},{right}->{natural}", a, b, preferred_element_type=jnp.float32)
    return jnp.einsum(f"{natural}->{result}", y)


def batched_product(a: Float[Array, "b g m k"], b: Float[Array, "b g k n"]) -> Array:
    """As `einsum`, but bfloat16 stays narrow on a CPU too.

    If a transposition made `a`, it must be `materialized`: jax 0.10 would fold that in, and fail.
    """
    if is_batch_invariant() or min(*a.shape[-2:], b.shape[-1]) < 16:
        return einsum("bgmk,bgkn->bgmn", a, b)
    return jnp.einsum("bgmk,bgkn->bgmn", a, b, preferred_element_type=jnp.float32)


def outer_product(
    left: Float[Array, "rows a"], right: Float[Array, "rows b"]
) -> Float[Array, "a b"]:
    """`left.T @ right`."""
    # In float32 the strips gain a third, which a small product would not repay in compile time.
    gains = left.dtype == jnp.bfloat16 or left.shape[1] * right.shape[1] >= 2**17
    if not gains or left.shape[1] % 64 or device_class() != "cpu" or cpu_matmul_transposes():
        return einsum("ra,rb->ab", left, right)
    return _outer_in_strips(left, right)


@partial(
    bilinear,
    left_gradient=lambda dy, right: einsum("rb,ab->ra", right, dy),
    right_gradient=lambda dy, left: einsum("ra,ab->rb", left, dy),
)
def _outer_in_strips(left: Array, right: Array) -> Array:
    # jax 0.10 has a fast kernel only for an untransposed left side. Transposing integers
    # hides the transposition from it, and strips of 64 columns keep it in cache.
    rows, width = left.shape
    strips = (
        left.view(f"uint{8 * left.dtype.itemsize}").reshape(rows, width // 64, 64).swapaxes(0, 1)
    )
    strips = lax.optimization_barrier(lax.optimization_barrier(strips).swapaxes(1, 2))
    return einsum("ar,rb->ab", strips.reshape(width, rows).view(left.dtype), right)


def project(
    x: Float[Array, "*tokens a"], matrix: Float[Array, "a b"] | QuantizedMatrix
) -> Float[Array, "*tokens b"]:
    """`x @ matrix` with operands in `x.dtype`, in the backward pass too."""
    matmul: Any = _matmul if x.dtype.itemsize >= 4 else _narrow_matmul(x.dtype)
    rows, matrix = vary_together((x.reshape(-1, x.shape[-1]), matrix))
    y = matmul(rows, dequantized(matrix))
    if suits_matvec(len(rows), matrix.shape):
        y = with_gradient_of(matvec(*lax.stop_gradient((rows, matrix))), y)
    return y.reshape(*x.shape[:-1], matrix.shape[1])


def project_transposed(
    x: Float[Array, "*tokens a"], table: Float[Array, "b a"]
) -> Float[Array, "*tokens b"]:
    """`project(x, table.T)`, for which a CPU would copy the table."""
    if device_class() != "cpu" and not is_batch_invariant():
        return project(x, table.T)
    matmul = _by_table if x.dtype.itemsize >= 4 else _narrow_by_table(x.dtype)
    y = matmul(*vary_together((x.reshape(-1, x.shape[-1]), table)))
    return y.reshape(*x.shape[:-1], len(table))


def project_groups(
    x: Float[Array, "batch seq groups a"], matrices: Float[Array, "groups a b"]
) -> Float[Array, "batch seq groups b"]:
    """`project`, with a matrix for each group."""
    if device_class() == "cpu":  # There a batched matmul is in float32 anyway.
        return einsum("bsgi,gio->bsgo", x, matrices)
    return jax.vmap(project, (-2, 0), -2)(x, matrices)


def _matmul(rows: Array, matrix: Array) -> Array:
    return einsum("ra,ab->rb", rows, matrix.astype(rows.dtype))


def _rows_gradient(dtype: Any, dy: Array, matrix: Array) -> Array:
    # Left in float32, the cotangent would promote both matmuls, at half the speed or less.
    return einsum("rb,ab->ra", dy.astype(dtype), matrix.astype(dtype))


def _matrix_gradient(dy: Array, rows: Array) -> Array:
    dmatrix = outer_product(rows, dy.astype(rows.dtype))
    # On CPU, jax 0.10 would fold a head's transposition in, and fail to run.
    return lax.optimization_barrier(dmatrix) if device_class() == "cpu" else dmatrix


@functools.cache
def _narrow_matmul(dtype: Any) -> Callable[[Array, Array], Array]:
    return bilinear(_matmul, partial(_rows_gradient, dtype), _matrix_gradient, inline=True)


def _by_table(rows: Array, table: Array) -> Array:
    table = table.astype(rows.dtype)
    if is_batch_invariant() or len(rows) > 32:
        return einsum("ra,ba->rb", rows, table)
    if rows.dtype == jnp.float32:  # The left operand is read where it lies, and the right packed.
        return einsum("ba,ra->br", table, rows).T
    # For a single row, jax 0.10 has no bfloat16 kernel.
    return einsum("ra,ba->rb", pad_axis(rows, 0, max(len(rows), 2)), table)[: len(rows)]


@functools.cache
def _narrow_by_table(dtype: Any) -> Callable[[Array, Array], Array]:
    def rows_gradient(dy: Array, table: Array) -> Array:
        return _matmul(dy.astype(dtype), table)

    def table_gradient(dy: Array, rows: Array) -> Array:
        return _matrix_gradient(dy, rows).T

    return bilinear(_by_table, rows_gradient, table_gradient, inline=True)


def exact_project(
    x: Float[Array, "*tokens a"], matrix: Float[Array, "a b"]
) -> Float[Array, "*tokens b"]:
    """`x @ matrix` to float32's precision. By default, accelerators round to 8 or 11 bits."""
    if x.dtype == jnp.bfloat16 and device_class() != "cpu" and not is_batch_invariant():
        rows, matrix = x.reshape(-1, x.shape[-1]), matrix.astype(jnp.float32)
        return _in_three_parts(rows, matrix).reshape(*x.shape[:-1], matrix.shape[1])
    return jnp.matmul(x.astype(jnp.float32), matrix, precision=lax.Precision.HIGHEST)


def _exact_matrix_gradient(dy: Array, rows: Array) -> Array:
    return _in_three_parts(rows.T, dy)


@partial(
    bilinear,
    left_gradient=partial(_rows_gradient, jnp.bfloat16),  # It is rounded to that in any case.
    right_gradient=_exact_matrix_gradient,
)
def _in_three_parts(rows: Array, matrix: Array) -> Array:
    """A float32 is the sum of three bfloat16s, which tensor cores multiply exactly."""
    parts = []
    for _ in range(3):
        parts.append(lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7))
        matrix -= parts[-1]
    high, middle, low = jnp.split(_matmul(rows, jnp.concatenate(parts, axis=1)), 3, axis=1)
    return high + (middle + low)
