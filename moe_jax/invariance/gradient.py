"""Batch-invariant values with ordinary gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.invariance.interpreter import batch_invariantly, is_batch_invariant

Tree = TypeVar("Tree")


def stage(function: Callable[..., Tree], *args: Any, invariant: bool) -> Tree:
    """`function(*args)`. If `invariant`, the backward pass recomputes it in the ordinary way."""
    if is_batch_invariant() or not invariant:
        return function(*args)
    call = partial(function, *args)
    return with_gradient_of(batch_invariantly(call), jax.checkpoint(call)())


def with_gradient_of(values: Tree, ordinary: Tree) -> Tree:
    """`ordinary` is never read, so the compiler drops the work that gave it."""

    def lend(value: Array, other: Array) -> Array:
        return _lend(value, other) if jnp.issubdtype(value.dtype, jnp.floating) else value

    return jax.tree.map(lend, values, ordinary)


_lend = jax.custom_jvp(lambda value, _: value)
_lend.defjvp(lambda primals, tangents: (_lend(*primals), tangents[1]))
