"""A few rows times a large matrix on a CPU, where reading the matrix is the whole cost.

XLA's matmul needs its operand in a buffer of its own, so it would copy a layer's or an expert's
matrix out of the stack, dequantise it, and pack it again. A reduction fuses with all of that.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from moe_jax._compat import is_tracing
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.quantized import QuantizedMatrix

MOST_ROWS = 4
TERMS = 8
"""Inputs that one pass adds up. LLVM vectorises the pass only if it can unroll `MOST_ROWS` such
sums; and more inputs, a power of two apart, would evict each other from the first cache."""
SMALLEST_MATRIX = 2**16
"""A smaller one is copied within the cache, and a matmul compiles faster."""


def suits_matvec(rows: int, shape: Sequence[int]) -> bool:
    """For a matrix of [..., inputs, outputs]."""
    inputs, outputs = shape[-2:]
    is_large = inputs * outputs >= SMALLEST_MATRIX and inputs % TERMS == 0
    return rows <= MOST_ROWS and is_large and device_class() == "cpu" and not is_batch_invariant()


def compiler_options() -> dict[str, int]:
    """For a program that is mostly `matvec`: AVX-512, if any. An inner `jit` takes none."""
    is_free = device_class() == "cpu" and not is_tracing()
    return {"xla_cpu_prefer_vector_width": 512} if is_free else {}


def matvec(
    rows: Float[Array, "rows a"], matrix: Float[Array, "a b"] | QuantizedMatrix
) -> Float[Array, "rows b"]:
    """In float32, with no gradient."""
    wide = materialized(rows.astype(jnp.float32))  # The work behind it would stop the unrolling.
    terms = 2 * TERMS if len(rows) == 1 else TERMS
    if isinstance(matrix, QuantizedMatrix):
        partial_sums = _by_groups(wide, matrix, math.gcd(matrix.group_size, terms))
    else:
        terms = math.gcd(len(matrix), terms)
        values = matrix.astype(rows.dtype).astype(jnp.float32).reshape(terms, -1, matrix.shape[1])
        partial_sums = _sums([values * row.reshape(terms, -1, 1) for row in wide], 0)
    return jnp.stack([x.reshape(-1, x.shape[-1]).sum(0) for x in partial_sums])


def _by_groups(rows: Array, matrix: QuantizedMatrix, terms: int) -> Sequence[Array]:
    """Multiplies by the codes, and scales each sum of terms that share a group."""
    (groups, outputs), per_byte = matrix.scales.shape, 8 // matrix.bits
    codes = matrix.codes.reshape(groups, terms // per_byte, -1, outputs).astype(jnp.int32)
    inputs = rows.reshape(len(rows), *codes.shape[:3], per_byte)
    if per_byte == 1:
        products = [codes.astype(jnp.float32) * x for x in inputs]
    else:
        low, high = (codes & 15).astype(jnp.float32), (codes >> 4).astype(jnp.float32)
        products = [low * x[..., :1] + high * x[..., 1:] for x in inputs]
    scales, offsets = (x[:, None].astype(jnp.float32) for x in (matrix.scales, matrix.offsets))
    pairs = zip(_sums(products, 1), inputs.sum((2, 4))[..., None], strict=True)
    return [_kept_from_the_library(x * scales + total * offsets) for x, total in pairs]


def _sums(arrays: list[Array], axis: int) -> Sequence[Array]:
    """In one loop, which reads each operand once."""

    def add(left: Any, right: Any) -> tuple[Array, ...]:
        return tuple(_kept_from_the_library(a + b) for a, b in zip(left, right, strict=True))

    return lax.reduce(tuple(arrays), (np.float32(0),) * len(arrays), add, (axis,))


def _kept_from_the_library(x: Array) -> Array:
    """Rounds nothing. XLA hands a plain sum and its operands to YNNPACK, which needs copies."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
