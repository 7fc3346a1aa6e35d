"""The public function, and its choice of back end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.common import Implementation, Kernel
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.grouped_matmul import cpu, grouped, reference
from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    SwiGLU,
    gated,
    is_elementwise,
)
from moe_jax.kernels.grouped_matmul.products import Fused
from moe_jax.kernels.grouped_matmul.sorting import most_rows
from moe_jax.kernels.grouped_matmul.xla import BatchedProducts
from moe_jax.manual_axes import vary_together


@partial(jax.jit, static_argnames=("activation", "implementation"))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras = ExpertExtras(),  # noqa: B008 (frozen)
    *,
    activation: Activation = SwiGLU(),  # noqa: B008 (frozen)
    implementation: Implementation | Kernel | None = None,
    layer: Int[Array, ""] | None = None,
) -> Float[Array, "tokens d_model"]:
    """`y[t] = sum_j weights[t, j] * expert[experts[t, j]](x[t])`; no token is dropped.

    An id that names no expert, such as -1, adds nothing and costs no matrix work. Products
    run in `x.dtype` and accumulate in float32; the matrices may be stored in another dtype.
    An `implementation` asked for by name runs or raises; None picks one for the device.

    With `layer`, the matrices are a stack of layers and there is no gradient. A CPU then
    reads only the chosen experts, where slicing the layer would copy them all.
    """
    options: Any = {
        "activation": gated(activation),
        "implementation": implementation,
        "layer": layer,
    }
    return apply_within(experts.size, x, experts, weights, matrices, extras, **options)


@partial(jax.jit, static_argnames=("room", "activation", "implementation"))
@jax.named_scope("experts")
def apply_within(
    room: int,
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    *,
    activation: Activation,
    implementation: Implementation | Kernel | None,
    layer: Array | None,
) -> Array:
    """`apply_experts` with buffers for only `room` assignments. No more ids may name an expert."""
    stacks = matrices
    if layer is not None:
        matrices = ExpertMatrices(*(stack[layer] for stack in stacks))
        extras = jax.tree.map(lambda stack: stack[layer], extras)
    _check_shapes(x, experts, weights, matrices)
    _check_extras(matrices, extras)
    if not experts.size:
        return jnp.zeros_like(x)
    operands = vary_together(
        (x, experts.astype(jnp.int32), weights.astype(jnp.float32), matrices, extras)
    )
    if implementation == "reference":
        return reference.apply_experts(*operands, activation)

    def on_cpu(*operands: Any) -> Array:
        if layer is not None and device_class() == "cpu":
            tokens, ids, shares, *_ = operands
            return cpu.apply_layer(tokens, ids, shares, stacks, extras, activation, room, layer)
        return cpu.apply_experts(*operands, activation, room)

    def in_groups(kernel: Any, *operands: Any) -> Array:
        num_experts, d_model, d_expert = matrices.gate.shape
        if kernel:
            kernel.require_dtype(x.dtype)
            is_fused, rows = isinstance(kernel, Fused), most_rows(room, num_experts, kernel.tile)
            if rows * max(d_model, d_expert if is_fused else 2 * d_expert) >= 2**31:
                kernel.require_support("its sorted rows would pass 2**31 elements")
            if is_fused and not is_elementwise(activation):
                kernel.require_support("the activation must be elementwise")
        return grouped.apply_experts(*operands, activation, room, kernel or BatchedProducts())

    if is_batch_invariant():  # That loop fixes the order of every sum.
        return on_cpu(*operands)
    return run_chosen("experts", implementation, in_groups, *operands, on_cpu=on_cpu)


def _check_shapes(x: Array, experts: Array, weights: Array, matrices: ExpertMatrices) -> None:
    require(x.ndim == 2, f"x must be [tokens, d_model], got {x.shape}")
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be floating-point, got {x.dtype}")
    require(experts.size < 2**31, f"tokens * k must be under 2**31, got {experts.size}")
    num_experts, d_model, d_expert = len(matrices.gate), x.shape[1], matrices.gate.shape[-1]
    require_shape("experts", experts, (len(x), experts.shape[-1]))
    require_shape("weights", weights, experts.shape)
    require_shape("matrices.gate", matrices.gate, (num_experts, d_model, d_expert))
    require_shape("matrices.up", matrices.up, matrices.gate.shape)
    require_shape("matrices.down", matrices.down, (num_experts, d_expert, d_model))


def _check_extras(matrices: ExpertMatrices, extras: ExpertExtras) -> None:
    require((extras.left is None) == (extras.right is None), "pass extras.left and .right together")
    for i, name in enumerate(matrices._fields):
        num_experts, inputs, outputs = matrices[i].shape
        if extras.bias is not None:
            require_shape(f"extras.bias.{name}", extras.bias[i], (num_experts, outputs))
        if extras.left is not None and extras.right is not None:
            rank = extras.left[i].shape[-1]
            require_shape(f"extras.left.{name}", extras.left[i], (num_experts, inputs, rank))
            require_shape(f"extras.right.{name}", extras.right[i], (num_experts, rank, outputs))
