"""Batch invariance: a token's result has the same bits whatever is computed beside it.

A compiler picks the order of a sum, and which roundings to skip, by shapes and by what it can
fuse. `batch_invariantly` takes those choices away from any function. `with_gradient_of` then
lends the result the gradient of the ordinary code, whose bits do not matter.
"""

from moe_jax.invariance.gradient import stage, with_gradient_of
from moe_jax.invariance.interpreter import batch_invariantly, is_batch_invariant, without_invariance

__all__ = [
    "batch_invariantly",
    "is_batch_invariant",
    "stage",
    "with_gradient_of",
    "without_invariance",
]
