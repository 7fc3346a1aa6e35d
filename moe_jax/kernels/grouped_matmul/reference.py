"""The meaning of the operations: every expert on every token."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    hidden_values,
)
from moe_jax.kernels.matmuls import einsum


def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
) -> Float[Array, "tokens d_model"]:
    if extras.left is not None:
        merge = partial(einsum, "ear,erb->eab")
        updates = jax.tree.map(merge, extras.left, extras.right)
        matrices = jax.tree.map(jnp.add, jax.lax.stop_gradient(matrices), updates)

    def project(name: str, spec: str, rows: Array) -> Array:
        bias = getattr(extras.bias, name)[:, None] if extras.bias else 0
        return einsum(spec, rows, getattr(matrices, name).astype(x.dtype)) + bias

    gate = None if matrices.gate is None else project("gate", "td,edf->etf", x)
    hidden = hidden_values(activation, gate, project("up", "td,edf->etf", x))
    outputs = project("down", "etf,efd->etd", hidden.astype(x.dtype))
    share = (jax.nn.one_hot(experts, len(matrices.up)) * weights[..., None]).sum(1)
    return jnp.sum(outputs * share.T[..., None], axis=0).astype(x.dtype)


def grouped_matmul(
    rows: Float[Array, "rows a"], matrices: Float[Array, "groups a b"], sizes: Int[Array, " groups"]
) -> Float[Array, "rows b"]:
    stops, row = jnp.cumsum(sizes)[:, None], jnp.arange(len(rows))
    is_own = (stops - sizes[:, None] <= row) & (row < stops)
    own_rows = jnp.where(is_own[..., None], rows, 0)
    products = einsum("gra,gab->grb", own_rows, matrices.astype(rows.dtype))
    return products.sum(0, where=is_own[..., None]).astype(rows.dtype)
