"""The experts' forward and backward pass, on rows that are already with their experts.

A back end supplies only the matmuls: a CPU for one tile of one expert, and an accelerator for
all groups at once. The routing weight scales the hidden values, not the output, so that its
gradient needs no expert's output to be kept or recomputed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels.grouped_matmul.backend import Epilogue, Outputs, Rows, add_up
from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    gate_and_up,
    hidden_values,
)

Weights = Float[Array, " rows"]


class Matmuls(Protocol):
    """Each multiplies a row by its own expert's matrix, with operands in the tokens' dtype."""

    def up(self, x: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]) -> Outputs:
        """`x @ gate` if there is a gate, and `x @ up`."""

    def down(self, hidden: Array) -> Array: ...

    def down_transposed(
        self, dy: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]
    ) -> Outputs: ...

    def up_transposed(self, dprojections: Sequence[Array]) -> Array:
        """`dgate @ gate.T + dup @ up.T`."""

    def matrix_gradients(
        self, x: Rows, dprojections: Sequence[Array], hidden: Array, dy: Rows
    ) -> Any: ...

    def narrow(self, rows: Array, matrices: Array) -> Array:
        """A differentiable matmul with a bias or a LoRA factor, which is narrower than a tile."""


class Gradients(NamedTuple):
    x: Float[Array, "rows d_model"]
    weights: Weights
    matrices: Any
    """As `matrix_gradients` gives them. None under LoRA."""
    extras: ExpertExtras


def forward(
    matmuls: Matmuls,
    x: Rows,
    weights: Weights,
    extras: ExpertExtras,
    activation: Activation,
    save: bool = True,
) -> tuple[Float[Array, "rows d_model"], list[Float[Array, "rows d_expert"]]]:
    """The weighted outputs; and, if `save`, the projections that the activation took."""

    def activate(products: Sequence[Array], added: Sequence[Array], weights: Array) -> Outputs:
        projections = list(map(jnp.add, products, added) if added else products)
        return Outputs([_hidden(activation, projections) * weights, *projections * save])

    added = [] if extras.is_empty else _added_to_up(matmuls, extras, x.gathered().array)
    (hidden, *projections), _ = matmuls.up(x, activate, added)
    hidden = hidden.astype(x.array.dtype)
    y = matmuls.down(hidden)
    if not extras.is_empty:
        y += _added_to_down(matmuls, extras, hidden, weights)
    return y, projections


def backward(
    matmuls: Matmuls,
    x: Rows,
    weights: Weights,
    extras: ExpertExtras,
    activation: Activation,
    projections: Sequence[Array],
    dy: Rows,
) -> Gradients:
    dtype, count = x.array.dtype, len(projections)

    def pull_back_activation(products: Any, side_inputs: Any, weights: Array) -> Outputs:
        dhidden = add_up([*products, *side_inputs[count:]])
        hidden, pull_back = jax.vjp(partial(_hidden, activation), list(side_inputs[:count]))
        return Outputs([hidden * weights, *pull_back(dhidden * weights)[0]], hidden * dhidden)

    side_inputs, dextras, dweights = list(projections), extras, 0
    if not extras.is_empty:
        hidden = (_hidden(activation, projections) * weights[:, None]).astype(dtype)
        _, pull_back = jax.vjp(partial(_added_to_down, matmuls), extras, hidden, weights)
        dextras, dhidden, dweights = pull_back(dy.gathered().array.astype(jnp.float32))
        side_inputs.append(dhidden)

    (hidden, *dprojections), by_tile = matmuls.down_transposed(
        dy, pull_back_activation, side_inputs
    )
    assert by_tile is not None
    dx = matmuls.up_transposed(dprojections)
    if not extras.is_empty:
        _, pull_back = jax.vjp(partial(_added_to_up, matmuls), extras, x.gathered().array)
        of_up, more_dx = pull_back([d.astype(jnp.float32) for d in dprojections])
        dx, dextras = dx + more_dx, jax.tree.map(jnp.add, dextras, of_up)

    dmatrices = None
    if extras.left is None:
        dmatrices = matmuls.matrix_gradients(x, dprojections, hidden.astype(dtype), dy)
    return Gradients(dx, jnp.sum(by_tile, axis=1) + dweights, dmatrices, dextras)


def _hidden(activation: Activation, projections: Sequence[Array]) -> Array:
    projections = [x.astype(jnp.float32) for x in projections]
    return hidden_values(activation, *gate_and_up(projections)).astype(jnp.float32)


def _added_to_up(matmuls: Matmuls, extras: ExpertExtras, x: Array) -> list[Array]:
    shaped_like: Any = extras.bias or extras.left
    names = ExpertMatrices._fields[shaped_like.gate is None : 2]
    return [_added(matmuls, extras, name, x, jnp.ones_like(x[:, 0])) for name in names]


def _added_to_down(matmuls: Matmuls, extras: ExpertExtras, hidden: Array, weights: Array) -> Array:
    # `hidden` already carries the routing weights, and the bias needs them too.
    return _added(matmuls, extras, "down", hidden, weights.astype(hidden.dtype))


def _added(matmuls: Matmuls, extras: ExpertExtras, name: str, rows: Array, scale: Array) -> Array:
    """`scale * bias + rows @ left @ right` for one projection, in float32."""
    bias, left, right = (None if part is None else getattr(part, name) for part in extras)
    terms = []
    if bias is not None:
        terms.append(matmuls.narrow(scale[:, None], bias[..., None, :]))
    if left is not None and right is not None:
        terms.append(matmuls.narrow(matmuls.narrow(rows, left).astype(rows.dtype), right))
    return sum(terms[1:], terms[0].astype(jnp.float32))
