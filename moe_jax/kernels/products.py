"""Matrix products with float32 results, arranged so that bfloat16 takes the fast path."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.devices import device_class
from moe_jax.manual_axes import vary_together


def product(spec: str, a: Array, b: Array) -> Array:
    """An einsum. On CPU, bfloat16 is fast only if the result is float32."""
    left, right, result = spec.replace("->", ",").split(",")
    if set(left) & set(right) & set(result) and device_class() == "cpu":
        # jax 0.10 compiles some batched bfloat16 products that it then cannot run.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if not is_batch_invariant():
        return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32)
    # Only for a result in this order does einsum keep the tokens, `a`, on the left.
    natural = "".join(sorted(result, key=lambda index: (index not in left, index not in right)))
    y = jnp.einsum(f"{left},{right}->{natural}", a, b, preferred_element_type=jnp.float32)
    return jnp.einsum(f"{natural}->{result}", y)


def outer_product(
    left: Float[Array, "rows a"], right: Float[Array, "rows b"]
) -> Float[Array, "a b"]:
    """`left.T @ right`."""
    rows, width = left.shape
    if left.dtype != jnp.bfloat16 or width % 64 or device_class() != "cpu":
        return product("ra,rb->ab", left, right)
    # jax 0.10 has a bfloat16 kernel only for an untransposed left side. Transposing integers
    # hides the transposition from it, and strips of 64 columns keep it in cache.
    strips = as_bits(left, left.dtype).reshape(rows, width // 64, 64).swapaxes(0, 1)
    strips = lax.optimization_barrier(lax.optimization_barrier(strips).swapaxes(1, 2))
    return product("ar,rb->ab", strips.reshape(width, rows).view(left.dtype), right)


def project(x: Float[Array, "*tokens a"], matrix: Float[Array, "a b"]) -> Float[Array, "*tokens b"]:
    """`x @ matrix` with operands in `x.dtype`, in the backward pass too."""
    rows, matrix = vary_together((x.reshape(-1, x.shape[-1]), matrix))
    y = _matmul(rows, matrix) if x.dtype.itemsize >= 4 else _narrow_matmul(rows, matrix)
    return y.reshape(*x.shape[:-1], matrix.shape[1])


def project_groups(
    x: Float[Array, "batch seq groups a"], matrices: Float[Array, "groups a b"]
) -> Float[Array, "batch seq groups b"]:
    """`project`, with a matrix for each group."""
    if device_class() == "cpu":  # There a batched product is in float32 anyway.
        return product("bsgi,gio->bsgo", x, matrices)
    return jax.vmap(project, (-2, 0), -2)(x, matrices)


def _matmul(rows: Array, matrix: Array) -> Array:
    return product("ra,ab->rb", rows, matrix.astype(rows.dtype))


def _narrow_backward(operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # Left in float32, the cotangent would promote both products, at half the speed or less.
    rows, matrix = operands
    dy = dy.astype(rows.dtype)
    drows = product("rb,ab->ra", dy, matrix.astype(rows.dtype))
    dmatrix = outer_product(rows, dy)
    if device_class() == "cpu":  # jax 0.10 would fold a head's transposition in, and fail to run.
        dmatrix = lax.optimization_barrier(dmatrix)
    return drows.astype(rows.dtype), dmatrix.astype(matrix.dtype)


_narrow_matmul = jax.custom_vjp(_matmul)
_narrow_matmul.defvjp(lambda *operands: (_matmul(*operands), operands), _narrow_backward)


def exact_project(
    x: Float[Array, "*tokens a"], matrix: Float[Array, "a b"]
) -> Float[Array, "*tokens b"]:
    """`x @ matrix` to float32's precision. By default, accelerators round to 8 or 11 bits."""
    if x.dtype == jnp.bfloat16 and device_class() != "cpu" and not is_batch_invariant():
        rows, matrix = vary_together((x.reshape(-1, x.shape[-1]), matrix.astype(jnp.float32)))
        return _in_three_parts(rows, matrix).reshape(*x.shape[:-1], matrix.shape[1])
    return jnp.matmul(x.astype(jnp.float32), matrix, precision=lax.Precision.HIGHEST)


@jax.custom_vjp
def _in_three_parts(rows: Array, matrix: Array) -> Array:
    """A float32 is the sum of three bfloat16s, which tensor cores multiply exactly."""
    parts = []
    for _ in range(3):
        parts.append(lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7))
        matrix -= parts[-1]
    high, middle, low = jnp.split(_matmul(rows, jnp.concatenate(parts, axis=1)), 3, axis=1)
    return high + (middle + low)


def _three_parts_backward(operands: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # The rows' gradient is rounded to bfloat16 in any case.
    return _narrow_backward(operands, dy)[0], _in_three_parts(operands[0].T, dy)


_in_three_parts.defvjp(lambda *x: (_in_three_parts(*x), x), _three_parts_backward)


def as_bits(x: Array, dtype: jnp.dtype) -> Array:
    """`x` in `dtype`, for a buffer that a loop updates; `.view(dtype)` reads it back.

    On CPU, jax 0.10 rewrites a whole bfloat16 buffer to update a slice, but not an integer one.
    """
    return x.astype(dtype).view(jnp.uint16 if dtype == jnp.bfloat16 else dtype)
