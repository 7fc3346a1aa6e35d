"""The public functions, and their choice of back end."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require, require_ids, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.common import Implementation, Kernel, require_floats
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fp8 import Fp8
from moe_jax.kernels.grouped_matmul import cpu, grouped, reference, sorted_rows
from moe_jax.kernels.grouped_matmul.backend import Fused
from moe_jax.kernels.grouped_matmul.fp8 import InFp8
from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    SwiGLU,
    check_activation,
    is_elementwise,
)
from moe_jax.kernels.grouped_matmul.sorting import most_rows
from moe_jax.kernels.grouped_matmul.xla import BatchedMatmuls
from moe_jax.kernels.quantized import dequantized, is_quantized
from moe_jax.manual_axes import vary_together

Choice = Implementation | Kernel | Fp8 | None


@standard_promotion()
def grouped_matmul(
    rows: Float[Array, "rows a"],
    matrices: Float[Array, "groups a b"],
    group_sizes: Int[Array, " groups"],
    *,
    implementation: Implementation | Kernel | None = None,
    fp8: bool = False,
) -> Float[Array, "rows b"]:
    """A grouped GEMM: the first `group_sizes[0]` rows times `matrices[0]`, and so on.

    The work follows the rows that are in a group. Every mode and order of differentiation works.

    Args:
        rows: [rows, a], sorted by group, as `dispatch` returns them.
        matrices: [groups, a, b]. They are cast to the rows' dtype; sums are in float32.
        group_sizes: [groups]. An empty group's matrix gets a gradient of exactly zero.
        implementation: a kernel's name, which runs or raises; None picks one for the device.
        fp8: round the operands to fp8, in the backward pass too, as `use_fp8` does.

    Returns:
        [rows, b] in the rows' dtype. Rows past the last group are never read, and give zeros.
    """
    group_sizes = np.asarray(group_sizes) if isinstance(group_sizes, list | tuple) else group_sizes
    require(rows.ndim == 2, f"rows must be [rows, a], got {rows.shape}")
    require(matrices.ndim == 3, f"matrices must be [groups, a, b], got {matrices.shape}")
    require_floats(rows=rows, matrices=matrices)
    require_shape("matrices", matrices, (len(matrices), rows.shape[1], matrices.shape[2]))
    require_shape("group_sizes", group_sizes, (len(matrices),))
    require_ids("group_sizes", group_sizes, len(rows) + 1)
    if not isinstance(group_sizes, jax.core.Tracer):
        total = np.sum(np.asarray(group_sizes))
        require(total <= len(rows), f"group_sizes add up to {total}, but rows has {len(rows)}")
    return _grouped_matmul(
        rows, matrices, group_sizes, Fp8(implementation) if fp8 else implementation
    )


@partial(jax.jit, static_argnames="implementation")
@jax.named_scope("experts")
def _grouped_matmul(rows: Array, matrices: Array, sizes: Array, implementation: Choice) -> Array:
    # Traced sizes cannot be refused, so they are cut off where a kernel would leave its arrays.
    stops = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, len(rows))), len(rows))
    operands = vary_together((rows, matrices, jnp.diff(stops, prepend=0)))
    if implementation == "reference" or not (rows.size and matrices.size):
        return reference.grouped_matmul(*operands)
    size = rows.dtype, len(rows), len(matrices), max(matrices.shape[1:])
    if isinstance(implementation, Fp8):
        return _in_fp8(implementation, size, sorted_rows.matmul, *operands)

    def in_groups(kernel: Any, *operands: Any) -> Array:
        if kernel:
            _require_fit(kernel, *size)
        return sorted_rows.matmul(kernel or BatchedMatmuls(), *operands)

    on_cpu = partial(sorted_rows.matmul, None)
    if is_batch_invariant():
        return on_cpu(*operands)
    return run_chosen("experts", implementation, in_groups, *operands, on_cpu=on_cpu)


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

    An expert is `activation(x @ gate, x @ up) @ down`; an activation of one argument takes the
    gate, and its result multiplies `x @ up`. With `gate=None` it is `activation(x @ up) @ down`.

    An id that names no expert, such as -1, adds nothing and costs no matrix work. Matmuls
    run in `x.dtype` and accumulate in float32; the matrices may be stored in another dtype.
    An `implementation` asked for by name runs or raises; None picks one for the device.

    With `layer`, the matrices and extras are stacks of layers, and the matrices get no gradient.
    A few tokens then read only their experts, where slicing the layer would copy them all.
    """
    if layer is not None:
        layer, extras = layer % len(matrices.up), jax.tree.map(lambda stack: stack[layer], extras)
    options: Any = {"activation": activation, "implementation": implementation, "layer": layer}
    return apply_within(experts.size, x, experts, weights, matrices, extras, **options)


@standard_promotion()
@partial(jax.jit, static_argnames=("max_rows", "activation", "implementation"))
@jax.named_scope("experts")
def apply_within(
    max_rows: int,
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    *,
    activation: Activation,
    implementation: Choice,
    layer: Array | None,
) -> Array:
    """`apply_experts` with buffers for `max_rows` assignments. No more ids may name an expert.

    The extras are one layer's, even where the matrices are a stack.
    """
    if not all(map(is_quantized, (*matrices.first_layer, matrices.down))):
        matrices = dequantized(matrices)
    stacks = matrices
    if layer is not None:
        stacks = jax.lax.stop_gradient(stacks)
        matrices = jax.tree.map(lambda stack: stack[layer], stacks)
    is_gated = matrices.gate is not None
    check_activation(activation, is_gated)
    _check_shapes(x, experts, weights, matrices)
    _check_extras(matrices, extras)
    if not experts.size:
        return jnp.zeros_like(x)
    is_few = layer is not None and experts.size < len(matrices.up)
    if is_few and device_class() != "cpu" and not is_batch_invariant():
        experts, matrices, extras = _only_the_chosen(experts, stacks, extras, layer)
    operands = vary_together(
        (x, experts.astype(jnp.int32), weights.astype(jnp.float32), matrices, extras)
    )
    if implementation == "reference":
        x, experts, weights, matrices, extras = dequantized(operands)
        return reference.apply_experts(x, experts, weights, matrices, extras, activation)
    num_experts, d_model, d_expert = matrices.up.shape
    if isinstance(implementation, Fp8):

        def run(kernel: InFp8, *operands: Any) -> Array:
            kernel = dataclasses.replace(kernel, has_extras=not extras.is_empty)
            return grouped.apply_experts(*operands, activation, max_rows, kernel)

        size = x.dtype, max_rows, num_experts, max(d_model, d_expert * len(matrices.first_layer))
        return _in_fp8(implementation, size, run, *dequantized(operands))

    def on_cpu(*operands: Any) -> Array:
        if layer is not None and device_class() == "cpu":
            in_stack = *operands[:3], stacks, operands[4], (jnp.asarray(layer, jnp.int32),)
            return cpu.apply_experts(*in_stack, activation, max_rows)
        return cpu.apply_experts(*operands, (), activation, max_rows)

    def in_groups(kernel: Any, *operands: Any) -> Array:
        if kernel:
            is_fused = isinstance(kernel, Fused)
            width = max(d_model, d_expert * (1 if is_fused else len(matrices.first_layer)))
            _require_fit(kernel, x.dtype, max_rows, num_experts, width)
            if is_fused and not is_elementwise(activation, is_gated):
                kernel.require_support("the activation must be elementwise")
        operands = dequantized(operands)
        return grouped.apply_experts(*operands, activation, max_rows, kernel or BatchedMatmuls())

    if is_batch_invariant():  # That loop fixes the order of every sum.
        return on_cpu(*operands)
    return run_chosen("experts", implementation, in_groups, *operands, on_cpu=on_cpu)


def _only_the_chosen(experts: Array, stacks: Any, extras: Any, layer: Any) -> tuple[Any, ...]:
    """An expert for each assignment. A kernel's operand is a copy, and would be the whole layer."""
    exists = (experts >= 0) & (experts < stacks.up.shape[1])
    ids = jnp.where(exists, experts, 0).ravel()
    return (
        jnp.where(exists, jnp.arange(experts.size).reshape(experts.shape), -1),
        jax.tree.map(lambda stack: stack[layer, ids], stacks),
        jax.tree.map(lambda extra: extra[ids], extras),
    )


def _in_fp8(
    fp8: Fp8, size: tuple[Any, int, int, int], run: Callable[..., Array], *operands: Any
) -> Array:
    """`run(back_end, *operands)`, with the kernel for fp8 and the one that emulates the rest."""

    def with_kernel(kernel: Any, *operands: Any) -> Array:
        def with_emulator(emulator: Any, *operands: Any) -> Array:
            back_end = InFp8(kernel, emulator or BatchedMatmuls())
            for each in filter(None, (kernel, emulator)):
                _require_fit(each, *size, back_end.tile)
            return run(back_end, *operands)

        on_cpu = partial(run, InFp8(kernel, sorted_rows.Loops()))
        if kernel and kernel.has_outer:
            return with_emulator(None, *operands)
        if is_batch_invariant():
            return on_cpu(*operands)
        return run_chosen("experts", fp8.emulator, with_emulator, *operands, on_cpu=on_cpu)

    return fp8.run(with_kernel, *operands)


def _require_fit(
    kernel: Any, dtype: Any, rows: int, groups: int, width: int, tile: int = 0
) -> None:
    kernel.require_dtype(dtype)
    if most_rows(rows, groups, tile or kernel.tile) * width >= 2**31:
        kernel.require_support("its sorted rows would pass 2**31 elements")


def _check_shapes(x: Array, experts: Array, weights: Array, matrices: ExpertMatrices) -> None:
    require(x.ndim == 2, f"x must be [tokens, d_model], got {x.shape}")
    require_floats(x=x)
    require(experts.size < 2**31, f"tokens * k must be under 2**31, got {experts.size}")
    num_experts, d_model, d_expert = len(matrices.up), x.shape[1], matrices.up.shape[-1]
    require_shape("experts", experts, (len(x), experts.shape[-1]))
    require_shape("weights", weights, experts.shape)
    require_shape("matrices.up", matrices.up, (num_experts, d_model, d_expert))
    if matrices.gate is not None:
        require_shape("matrices.gate", matrices.gate, matrices.up.shape)
    require_shape("matrices.down", matrices.down, (num_experts, d_expert, d_model))


def _check_extras(matrices: ExpertMatrices, extras: ExpertExtras) -> None:
    require((extras.left is None) == (extras.right is None), "pass extras.left and .right together")
    for name, matrix in matrices._asdict().items():
        own = {part: getattr(x, name) for part, x in extras._asdict().items() if x is not None}
        for part, array in own.items():
            require(
                (array is None) == (matrix is None),
                f"extras.{part}.{name} must be None where matrices.{name} is, and only there",
            )
        if matrix is not None:
            num_experts, inputs, outputs = matrix.shape
            rank = own["left"].shape[-1] if "left" in own else 0
            shapes = {"bias": (outputs,), "left": (inputs, rank), "right": (rank, outputs)}
            for part, array in own.items():
                require_shape(f"extras.{part}.{name}", array, (num_experts, *shapes[part]))
