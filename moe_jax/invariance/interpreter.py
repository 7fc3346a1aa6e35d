"""Traces a function, and evaluates it again in operations that leave the compiler no choice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from moe_jax.invariance.arithmetic import opaque_zero, ordered_sum, rounded, tiled_dot
from moe_jax.invariance.primitives import CALLS, ROUNDING, require_known

Tree = TypeVar("Tree")

_is_tracing = jax.make_user_context(default_value=False)  # Part of the key of JAX's caches.


def is_batch_invariant() -> bool:
    """Whether `batch_invariantly` is tracing. Code that picks tiles by its shapes must then not."""
    return _is_tracing.value


def batch_invariantly(function: Callable[[], Tree]) -> Tree:
    """`function()`, without a gradient.

    The left operand of each matmul must be the one that holds the tokens.
    """
    with _is_tracing(True):
        traced, result = jax.make_jaxpr(function, return_shape=True)()
    outputs = _evaluate(opaque_zero(), traced.jaxpr, lax.stop_gradient(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def without_invariance(function: Callable[[], Tree]) -> Tree:
    """`function()` at its ordinary speed, for a result that no log-probability depends on."""
    if not is_batch_invariant():
        return function()

    def _without_invariance() -> Tree:
        return function()

    with _is_tracing(False):
        return jax.jit(_without_invariance)()


def _evaluate(zero: Array, jaxpr: Any, constants: Sequence[Any], *args: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        source = equation.source_info
        scopes = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=scopes):
            results = _apply(zero, equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _call(zero: Array, body: Any, *args: Any) -> list[Any]:
    return _evaluate(zero, getattr(body, "jaxpr", body), getattr(body, "consts", ()), *args)


def _apply(zero: Array, equation: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and params["name"] == "_without_invariance":
        return equation.primitive.bind(*args, **params)
    if name in CALLS:
        return _call(zero, params.get("jaxpr") or params["call_jaxpr"], *args)
    if name == "scan":
        return _scan(zero, equation, args)
    if name == "while":
        return _while(zero, args, **params)
    if name == "cond":
        return lax.switch(args[0], [partial(_call, zero, x) for x in params["branches"]], *args[1:])
    require_known(equation)
    if equation.primitive.multiple_results:
        return equation.primitive.bind(*args, **params)

    result: Any = equation.outvars[0].aval
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return [equation.primitive.bind(*args, **params)]
    with jax.enable_x64(result.dtype.itemsize == 8):  # A router may have asked for float64.
        return [_arithmetic(zero, equation, args)]


def _arithmetic(zero: Array, equation: JaxprEqn, args: list[Any]) -> Array:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return rounded(tiled_dot(args[0], args[1], zero, **params), zero)
    if name == "reduce_sum" and len(params["axes"]) < args[0].ndim:  # A scalar is no token's.
        return rounded(ordered_sum(args[0], params["axes"]), zero)
    if name == "div":  # XLA does this itself, but only where the divisor is broadcast.
        return rounded(args[0] * rounded(lax.reciprocal(jnp.asarray(args[1])), zero), zero)
    if name == "rsqrt":  # A CPU's vector instruction for it is only an estimate.
        return rounded(1 / rounded(lax.sqrt(args[0]), zero), zero)
    result = equation.primitive.bind(*args, **params)
    if name == "stack":  # Or each reader of a slice repeats all the guarded work behind it.
        return lax.optimization_barrier(result)
    is_lossy = name == "convert_element_type" and not _is_widening(args[0], result)
    return rounded(result, zero) if is_lossy or name in ROUNDING else result


def _is_widening(before: Any, after: Array) -> bool:
    dtype = jax.typeof(before).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < after.dtype.itemsize


def _scan(zero: Array, equation: JaxprEqn, args: list[Any]) -> list[Any]:
    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.shape for a, b in zip(outer, inner, strict=True))

    body, params = equation.params["jaxpr"], equation.params
    carried = count_unstacked(equation.outvars, body.out_avals)
    whole = count_unstacked(equation.invars, body.in_avals)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _call(zero, body, *args[: whole - carried], *carry, *slices)
        return results[:carried], results[carried:]

    start, order = args[whole - carried : whole], (params["length"], params["reverse"])
    carry, stacked = lax.scan(step, start, args[whole:], *order)
    return [*carry, *stacked]


def _while(
    zero: Array,
    args: list[Any],
    *,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Any]:
    constants = cond_nconsts + body_nconsts
    return lax.while_loop(
        lambda carry: _call(zero, cond_jaxpr, *args[:cond_nconsts], *carry)[0],
        lambda carry: _call(zero, body_jaxpr, *args[cond_nconsts:constants], *carry),
        args[constants:],
    )
