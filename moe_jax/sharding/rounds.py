"""A sum of equal rounds of work whose number depends on the data, with its gradient.

Shapes fit the usual load, which takes one round. A greater load takes more time, never
more memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

Round = Callable[..., Array]
"""`(index, plan, *operands)` gives a term. `plan` holds integers, the operands floats.

The last operand is the matrices.
"""


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def in_rounds(run: Round, count: Int[Array, ""], plan: Any, operands: tuple[Any, ...]) -> Array:
    return _add_others(run, count, plan, operands, run(0, plan, *operands))


def _add_others(run: Round, count: Array, plan: Any, operands: Any, first: Array) -> Array:
    return lax.fori_loop(1, count, lambda index, y: y + run(index, plan, *operands), first)


def _forward(run: Round, count: Array, plan: Any, operands: Any) -> tuple[Array, Any]:
    # The first round keeps what its backward pass needs. The others are computed again.
    first, pull_back_first = jax.vjp(partial(run, 0, plan), *operands)
    return _add_others(run, count, plan, operands, first), (pull_back_first, count, plan, operands)


def _backward(run: Round, residuals: Any, dy: Array) -> tuple[Any, ...]:
    pull_back_first, count, plan, operands = residuals

    def add_round(index: Array, gradients: Any) -> Any:
        _, pull_back = jax.vjp(partial(run, index, plan), *operands)
        return jax.tree.map(jnp.add, gradients, pull_back(dy))

    # The matrices' first gradient stays out of the loop, so that it can overlap what follows.
    *of_tokens, of_matrices = pull_back_first(dy)
    start = *of_tokens, jax.tree.map(jnp.zeros_like, of_matrices)
    *of_tokens, later = lax.fori_loop(1, count, add_round, start)
    return None, None, (*of_tokens, jax.tree.map(jnp.add, of_matrices, later))


in_rounds.defvjp(_forward, _backward)
