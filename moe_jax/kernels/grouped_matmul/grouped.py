"""The accelerator path: sort the assignments by expert, then six products over the groups."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.common import sum_rows, take_rows
from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    weighted_hidden,
)
from moe_jax.kernels.grouped_matmul.products import Finished, GroupedProducts, Rows, Term, add_up
from moe_jax.kernels.grouped_matmul.sorting import Groups, sort_into_groups
from moe_jax.kernels.grouped_matmul.xla import BatchedProducts
from moe_jax.kernels.tags import tag


@partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    room: int,
    kernel: GroupedProducts,
) -> Float[Array, "tokens d_model"]:
    return _forward(x, experts, weights, matrices, extras, activation, room, kernel, save=False)[0]


def _forward(
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    room: int,
    kernel: GroupedProducts,
    save: bool = True,
) -> tuple[Array, Any]:
    def activate(products: Sequence[Array], added: Sequence[Array], weight: Array) -> Finished:
        gate, up = map(jnp.add, products, added) if added else products
        return Finished([activation(gate, up) * weight, *([gate, up] if save else [])])

    mlp = ExpertMatrices(*(stack.astype(x.dtype) for stack in matrices))
    groups = sort_into_groups(
        experts, len(mlp.gate), room, tile=kernel.tile, multiple=kernel.row_multiple
    )
    groups = tag(groups, "routing")
    rows, weight = _sorted(x, groups, kernel, mlp), take_rows(weights.ravel(), groups.assignment)
    times, added = partial(_small_product, groups), []
    if not extras.is_empty:
        added = jnp.split(extras.of_gate_and_up(times, rows.gathered().array).astype(x.dtype), 2, 1)
    (hidden, *saved), _ = kernel.matmul(groups, [Term(rows, mlp[:2])], weight, activate, added)
    saved = tag(saved, "expert_projections")
    (outputs,), _ = kernel.matmul(groups, [Term(Rows(hidden), [mlp.down])], weight)
    if not extras.is_empty:
        outputs += extras.of_down(times, hidden, weight)
    return sum_rows(outputs, groups.row).astype(x.dtype), (
        x,
        weight,
        matrices,
        extras,
        groups,
        saved,
    )


def _backward(
    activation: Activation, room: int, kernel: GroupedProducts, residuals: Any, dy: Array
) -> tuple[Any, ...]:
    def pull_back_activation(
        products: Sequence[Array], beside: Sequence[Array], weight: Array
    ) -> Finished:
        gate, up, *added = beside
        dhidden, (active, pull_back) = add_up([*products, *added]), jax.vjp(activation, gate, up)
        return Finished([active * weight, *pull_back(dhidden * weight)], active * dhidden)

    x, weight, matrices, extras, groups, saved = residuals
    mlp = ExpertMatrices(*(stack.astype(x.dtype) for stack in matrices))
    rows, drows = _sorted(x, groups, kernel, mlp), _sorted(dy, groups, kernel, mlp)
    times, beside, dextras, dweight_extra = partial(_small_product, groups), saved, extras, 0
    if not extras.is_empty:
        gate, up = saved
        hidden = groups.used(weighted_hidden(activation, gate, up, weight)).astype(x.dtype)
        dextras, dhidden, dweight_extra = extras.pull_back_down(
            times, hidden, weight, drows.gathered().array
        )
        beside = [*saved, dhidden]

    (hidden, dgate, dup), dweight = kernel.matmul(
        groups, [Term(drows, [mlp.down])], weight, pull_back_activation, beside, transpose=True
    )
    terms = [Term(Rows(dgate), [mlp.gate]), Term(Rows(dup), [mlp.up])]
    (dx,), _ = kernel.matmul(groups, terms, weight, transpose=True)
    if not extras.is_empty:
        of_gate_and_up, dx_extra = extras.pull_back_gate_and_up(
            times, rows.gathered().array, jnp.concatenate([dgate, dup], axis=1)
        )
        dx, dextras = dx + dx_extra, jax.tree.map(jnp.add, dextras, of_gate_and_up)

    dmatrices = None
    if extras.left is None:
        dmatrices = ExpertMatrices(
            *kernel.outer(groups, rows, [Rows(dgate), Rows(dup)], matrices.gate.dtype),
            *kernel.outer(groups, Rows(hidden), [drows], matrices.down.dtype),
        )
    assert dweight is not None
    dweights = take_rows(jnp.sum(dweight, axis=1) + dweight_extra, groups.row)
    return sum_rows(dx, groups.row).astype(x.dtype), None, dweights, dmatrices, dextras


apply_experts.defvjp(_forward, _backward)


def _sorted(tokens: Array, groups: Groups, kernel: GroupedProducts, mlp: ExpertMatrices) -> Rows:
    return kernel.prepare(Rows(tokens, groups.assignment // groups.row.shape[1]), mlp.gate.shape[2])


def _small_product(groups: Groups, rows: Array, matrices: Array) -> Array:
    """A rank or a bias is narrower than a kernel's tile."""
    matrices = matrices.astype(rows.dtype)
    return groups.used(BatchedProducts().ragged_matmul(rows, matrices, groups.sizes))
