"""Inside `shard_map`, an array's type names the mesh axes over which its value varies.

A loop's carry and a custom VJP's operands must have their final type from the start.
Outside `shard_map` these functions change nothing.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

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
