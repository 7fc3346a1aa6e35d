"""The accelerator path: sort rows by expert, then one grouped matmul per projection."""

from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.kernels.experts.mlp import Activation, ExpertExtras, ExpertMatrices, weighted_hidden
from moe_jax.kernels.experts.sorting import flat_experts, group_sizes, stable_order
from moe_jax.kernels.experts.xla import BatchedProducts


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


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    kernel: GroupedMatmul,
) -> Float[Array, "tokens d_model"]:
    return _forward(x, experts, weights, matrices, extras, activation, kernel)[0]


def _forward(
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    extras: ExpertExtras,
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
    times, weight = partial(_small_product, sizes), weights.ravel()[order]
    if not extras.is_empty:
        added = jnp.split(extras.of_gate_and_up(times, rows), 2, axis=1)
        gate, up = (gate + added[0]).astype(x.dtype), (up + added[1]).astype(x.dtype)
    hidden = weighted_hidden(activation, gate, up, weight).astype(x.dtype)
    outputs = _used(kernel.matmul(hidden, mlp.down, sizes), sizes)
    if not extras.is_empty:
        outputs += extras.of_down(times, hidden, weight)
    # A gather by the inverse permutation needs no atomic adds, so the sum is deterministic.
    y = outputs[row_of].sum(1, dtype=jnp.float32)
    return y.astype(x.dtype), (x, weights, matrices, extras, sizes, order, row_of, gate, up)


def _backward(
    activation: Activation, kernel: GroupedMatmul, residuals: Any, dy: Array
) -> tuple[Any, ...]:
    x, weights, matrices, extras, sizes, order, row_of, gate, up = residuals
    k = weights.shape[1]
    mlp = ExpertMatrices(*(stack.astype(x.dtype) for stack in matrices))

    def times_transposed(rows: Array, stack: Array) -> Array:
        return _used(kernel.matmul(rows, stack, sizes, transpose=True), sizes).astype(jnp.float32)

    rows, drows = _used(x[order // k], sizes), _used(dy[order // k], sizes)
    times, weight = partial(_small_product, sizes), _used(weights.ravel()[order], sizes)
    hidden, pull_back = jax.vjp(partial(weighted_hidden, activation), gate, up, weight)
    hidden = hidden.astype(x.dtype)
    of_down, dhidden_extra, dweight_extra = extras.pull_back_down(times, hidden, weight, drows)
    dgate, dup, dweights = pull_back(times_transposed(drows, mlp.down) + dhidden_extra)
    dprojected = jnp.concatenate([dgate, dup], axis=1)
    of_gate_and_up, dx_extra = extras.pull_back_gate_and_up(times, rows, dprojected)
    dx = times_transposed(dgate, mlp.gate) + times_transposed(dup, mlp.up) + dx_extra

    dmatrices = None
    if extras.left is None:
        dmatrices = ExpertMatrices(
            kernel.outer(rows, dgate, sizes).astype(matrices.gate.dtype),
            kernel.outer(rows, dup, sizes).astype(matrices.up.dtype),
            kernel.outer(hidden, drows, sizes).astype(matrices.down.dtype),
        )
    dextras = jax.tree.map(jnp.add, of_down, of_gate_and_up)
    dweights = (dweights + dweight_extra)[row_of]
    return dx[row_of].sum(1).astype(x.dtype), None, dweights, dmatrices, dextras


apply_experts.defvjp(_forward, _backward)


def _small_product(sizes: Array, rows: Array, matrices: Array) -> Array:
    """A rank or a bias is narrower than a kernel's tile."""
    return _used(BatchedProducts().matmul(rows, matrices.astype(rows.dtype), sizes), sizes)


def _used(rows: Array, sizes: Array) -> Array:
    """Zeroes the rows past the last group, which kernels leave unwritten."""
    used = jnp.arange(len(rows)) < sizes.sum()
    return jnp.where(used.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
