"""Inside `shard_map`, an array's type names the mesh axes over which its value varies.

A loop's carry and a custom VJP's operands must have their final type from the start.
Outside `shard_map` these functions change nothing.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import ManualAxisType
from jaxtyping import Array

from moe_jax._compat import check_vma

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset[str]:
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(own.varying for own in types))


def vary(tree: Tree, axes: Iterable[str]) -> Tree:
    """Costs nothing. In the backward pass it is a sum over the axes that it adds."""
    wanted = frozenset(axes)

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(wanted - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if wanted else tree


def vary_like(tree: Tree, like: Any) -> Tree:
    return vary(tree, varying_axes(like))


def vary_together(tree: Tree) -> Tree:
    return vary_like(tree, tree)


def vary_as_total(tree: Tree, like: Any, axes: tuple[str, ...]) -> Tree:
    """Varying as `like` does once it is summed over `axes`."""
    return vary(tree, varying_axes(like) - set(axes))


def max_over(x: Array, axes: tuple[str, ...]) -> Array:
    return lax.pmax(x, axes) if axes else x


def without_types(kernel: Callable[..., Tree], *operands: Any, **options: Any) -> Tree:
    """Calls a Pallas kernel, which does not say how its result varies.

    The kernel sees operands that seem not to vary, so it belongs under a custom VJP.
    """
    axes = varying_axes(operands)
    plain = jax.tree.map(_forget.bind, operands) if axes else operands
    with check_vma(False):
        result = kernel(*plain, **options)
    return vary(result, axes)


def differentiable_without_types(
    kernel: Callable[..., Tree], *operands: Any, **options: Any
) -> Tree:
    """The same, for a kernel that brings its own gradient."""
    run = partial(kernel, **options)

    @jax.custom_vjp
    def call(operands: Any) -> Tree:
        return without_types(run, *operands)

    def backward(pull_back: Any, cotangent: Any) -> tuple[Any]:
        def pull(pull_back: Any, cotangent: Any) -> Any:
            floats = pull_back(cotangent)
            return jax.tree.map(lambda d: None if d.dtype == jax.dtypes.float0 else d, floats)

        return (without_types(pull, pull_back, cotangent),)

    call.defvjp(lambda operands: without_types(partial(jax.vjp, run), *operands), backward)
    return call(vary_together(operands))


_forget = Primitive("forget_varying")
_forget.def_abstract_eval(lambda x: x.update(manual_axis_type=ManualAxisType()))
mlir.register_lowering(_forget, lambda _, x: [x])
