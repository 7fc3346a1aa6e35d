"""The accelerator path: sort rows by expert, then one grouped matmul per projection."""

from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.experts.mlp import Activation, ExpertMatrices, weighted_hidden
from moe_jax.kernels.experts.sorting import flat_experts, group_sizes, stable_order


class GroupedMatmul(Protocol):
    """Products over consecutive groups of rows."""

    @property
    def row_multiple(self) -> int: ...

    def matmul(
        self,
        rows: Float[Array, "rows a"],
        matrices: Float[Array, "groups _ _"],
        sizes: Int[Array, " groups"],
        *,
        transpose: bool = False,
    ) -> Float[Array, "rows b"]:
        """Each row times its group's matrix. Rows past the last group come back undefined."""
        ...

    def outer(
        self,
        left: Float[Array, "rows a"],
        right: Float[Array, "rows b"],
        sizes: Int[Array, " groups"],
    ) -> Float[Array, "groups a b"]:
        """`left.T @ right` within each group. Rows past the last group must be finite."""
        ...


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    activation: Activation,
    kernel: GroupedMatmul,
) -> Float[Array, "tokens d_model"]:
    return _forward(x, experts, weights, matrices, activation, kernel)[0]


def _forward(
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    activation: Activation,
    kernel: GroupedMatmul,
) -> tuple[Array, Any]:
    num_experts, k = len(matrices.gate), experts.shape[1]
    flat = flat_experts(experts, num_experts)
    sizes, order = group_sizes(flat, num_experts), stable_order(flat, num_experts)
    row_of = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    row_of = row_of.reshape(experts.shape)
    order = pad_axis(order, 0, round_up(len(order), kernel.row_multiple))
    mlp = ExpertMatrices(*(stack.astype(x.dtype) for stack in matrices))

    rows = x[order // k]
    gate, up = (_used(kernel.matmul(rows, w, sizes), sizes) for w in (mlp.gate, mlp.up))
    hidden = weighted_hidden(activation, gate, up, weights.ravel()[order])
    outputs = _used(kernel.matmul(hidden.astype(x.dtype), mlp.down, sizes), sizes)
    # A gather by the inverse permutation needs no atomic adds, so the sum is deterministic.
    y = outputs[row_of].sum(1, dtype=jnp.float32)
    return y.astype(x.dtype), (x, weights, matrices, sizes, order, row_of, gate, up)


def _backward(
    activation: Activation, kernel: GroupedMatmul, residuals: Any, dy: Array
) -> tuple[Any, ...]:
    x, weights, matrices, sizes, order, row_of, gate, up = residuals
    k = weights.shape[1]
    mlp = ExpertMatrices(*(stack.astype(x.dtype) for stack in matrices))

    def times_transposed(rows: Array, stack: Array) -> Array:
        return _used(kernel.matmul(rows, stack, sizes, transpose=True), sizes).astype(jnp.float32)

    rows, drows = _used(x[order // k], sizes), _used(dy[order // k], sizes)
    hidden, pull_back = jax.vjp(
        partial(weighted_hidden, activation), gate, up, _used(weights.ravel()[order], sizes)
    )
    dgate, dup, dweights = pull_back(times_transposed(drows, mlp.down))
    dx = (times_transposed(dgate, mlp.gate) + times_transposed(dup, mlp.up))[row_of].sum(1)
    dmatrices = ExpertMatrices(
        kernel.outer(rows, dgate, sizes).astype(matrices.gate.dtype),
        kernel.outer(rows, dup, sizes).astype(matrices.up.dtype),
        kernel.outer(hidden.astype(x.dtype), drows, sizes).astype(matrices.down.dtype),
    )
    return dx.astype(x.dtype), None, dweights[row_of], dmatrices


apply_experts.defvjp(_forward, _backward)


def _used(rows: Array, sizes: Array) -> Array:
    """Zeroes the rows past the last group, which kernels leave unwritten."""
    used = jnp.arange(len(rows)) < sizes.sum()
    return jnp.where(used.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
