"""The meaning of the operation: every expert on every token."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.grouped_matmul.mlp import Activation, ExpertExtras, ExpertMatrices
from moe_jax.kernels.products import product


def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
) -> Float[Array, "tokens d_model"]:
    if extras.left is not None:
        merge = partial(product, "ear,erb->eab")
        updates = jax.tree.map(merge, extras.left, extras.right)
        matrices = jax.tree.map(jnp.add, jax.lax.stop_gradient(matrices), updates)
    gate, up, down = (matrix.astype(x.dtype) for matrix in matrices)
    biases = [bias[:, None] for bias in extras.bias] if extras.bias else [0, 0, 0]
    share = (jax.nn.one_hot(experts, len(gate)) * weights[..., None]).sum(1)
    hidden = activation(
        product("td,edf->etf", x, gate) + biases[0], product("td,edf->etf", x, up) + biases[1]
    )
    outputs = product("etf,efd->etd", hidden.astype(x.dtype), down) + biases[2]
    return jnp.sum(outputs * share.T[..., None], axis=0).astype(x.dtype)
