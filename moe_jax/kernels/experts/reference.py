"""The meaning of the operation: every expert on every token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.experts.mlp import Activation, ExpertMatrices
from moe_jax.kernels.products import product


def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    activation: Activation,
) -> Float[Array, "tokens d_model"]:
    gate, up, down = (matrix.astype(x.dtype) for matrix in matrices)
    share = (jax.nn.one_hot(experts, len(gate)) * weights[..., None]).sum(1)
    hidden = activation(product("td,edf->etf", x, gate), product("td,edf->etf", x, up))
    outputs = product("etf,efd->etd", hidden.astype(x.dtype), down)
    return jnp.sum(outputs * share.T[..., None], axis=0).astype(x.dtype)
