"""The primitives whose bits the interpreter can answer for. JAX adds others with each release."""

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from moe_jax.errors import require

CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
ROUNDING = {
    *("add", "add_any", "sub", "mul", "rem", "square", "integer_pow", "pow", "sqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tanh"),
}
"""Each element is rounded on its own."""
REWRITTEN = {"dot_general", "reduce_sum", "div", "rsqrt", "convert_element_type"}
EXACT = {
    *("abs", "neg", "sign", "floor", "ceil", "round", "nextafter", "reduce_precision"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "le_to", "lt_to", "is_finite", "select_n"),
    *("max", "min", "clamp", "reduce_max", "reduce_min", "cummax", "cummin", "pmax", "pmin"),
    *("argmax", "argmin", "sort", "top_k", "reduce", "iota", "bitcast_convert_type"),
    *("reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "tile", "pad"),
    *("concatenate", "stack", "split", "unstack", "slice", "dynamic_slice", "gather"),
    *("dynamic_update_slice", "scatter", "scatter-max", "scatter-min"),
    *("all_gather", "all_gather_invariant", "all_to_all", "ragged_all_to_all", "ppermute"),
    *("copy", "name", "stop_gradient", "optimization_barrier", "pvary", "sharding_constraint"),
    "restrict_autodiff",
}
"""They move, compare or choose, and round nothing."""
LEFT_TO_THE_CALLER = {"scatter-add", "psum", "psum_invariant"}
"""Sums in no fixed order. The layers use them for stats, and where all terms but one are zero."""


def require_known(equation: JaxprEqn) -> None:
    name = equation.primitive.name
    is_known = name in ROUNDING | REWRITTEN | LEFT_TO_THE_CALLER or _is_exact(equation)
    require(
        is_known,
        f"batch_invariant cannot fix the bits of {name} on floats; write it with elementwise "
        "functions, sums and matmuls",
    )


def _is_exact(equation: JaxprEqn) -> bool:
    """Nothing rounds an integer, but a body, such as a reduction's, may do anything."""
    dtypes = (getattr(atom.aval, "dtype", int) for atom in (*equation.invars, *equation.outvars))
    has_floats = any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
    inner = (step for body in jaxprs_in_params(equation.params) for step in body.eqns)
    return (equation.primitive.name in EXACT or not has_floats) and all(map(_is_exact, inner))
