"""The Mixture-of-Experts layer."""

from types import SimpleNamespace

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require_integers
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.experts import ExpertMatrices, SwiGLU, apply_experts
from moe_jax.kernels.experts.mlp import Activation
from moe_jax.layers.basic import init_matrix, layer_input
from moe_jax.layers.mlp import MLP
from moe_jax.layers.router import Router
from moe_jax.routing import RouterConfig, RouterStats, Routing


class Experts(nnx.Module):
    """The routed experts' matrices, stacked."""

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        num_experts: int,
        *,
        activation: Activation,
        implementation: Implementation | None,
        param_dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.gate = init_matrix(rngs, (num_experts, d_model, d_expert), param_dtype)
        self.up = init_matrix(rngs, (num_experts, d_model, d_expert), param_dtype)
        self.down = init_matrix(rngs, (num_experts, d_expert, d_model), param_dtype)
        self.activation = activation
        self.implementation = implementation
        self.layer: Array | None = nnx.data(None)
        """Set while decoding, where the matrices stay stacked over layers."""

    def __call__(
        self, x: Float[Array, "batch seq d_model"], routing: Routing
    ) -> Float[Array, "batch seq d_model"]:
        k = routing.experts.shape[-1]
        return apply_experts(
            x.reshape(-1, x.shape[-1]),
            routing.experts.reshape(-1, k),
            routing.weights.reshape(-1, k),
            ExpertMatrices(self.gate[...], self.up[...], self.down[...]),
            activation=self.activation,
            implementation=self.implementation,
            layer=self.layer,
        ).reshape(x.shape)


class MoE(nnx.Module):
    """A router, the experts it chooses from, and optional shared experts.

    Args:
        shared_experts: experts of width `d_expert` that every token passes through.
        activation: combines an expert's gate and up projections. It must be hashable.
        hash_table: each token id's experts, for `select="hash"`.
        dtype: of the computation and the output; None follows the input.
    """

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        config: RouterConfig,
        *,
        shared_experts: int = 0,
        activation: Activation = SwiGLU(),  # noqa: B008 (frozen)
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = SimpleNamespace(d_model=d_model, d_expert=d_expert, shared_experts=shared_experts)
        require_integers(sizes, "d_model", "d_expert")
        require_integers(sizes, "shared_experts", at_least=0)
        check_implementation(implementation)
        self.d_model, self.dtype = d_model, dtype
        self.router = Router(
            d_model, config, hash_table=hash_table, param_dtype=param_dtype, rngs=rngs
        )
        self.experts = Experts(
            d_model,
            d_expert,
            config.num_experts,
            activation=activation,
            implementation=implementation,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        d_shared = shared_experts * d_expert
        self.shared = (
            MLP(d_model, d_shared, activation=activation, param_dtype=param_dtype, rngs=rngs)
            if shared_experts
            else None
        )

    def __call__(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        segment_ids: Int[Array, "batch seq"] | None = None,
        *,
        token_ids: Int[Array, "batch seq"] | None = None,
        replay: Int[Array, "batch seq k"] | None = None,
        key: Array | None = None,
        train: bool | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], RouterStats]:
        """Returns the output, which is zero on padding, and the router's stats.

        `replay` names the experts to use. `train=None` follows `train()` and `eval()`.
        """
        x, _ = layer_input(x, segment_ids, self.d_model, self.dtype)
        routing, stats = self.router(
            x, segment_ids=segment_ids, token_ids=token_ids, replay=replay, key=key, train=train
        )
        y = self.experts(x, routing)
        if self.router.config.zero_experts:
            is_zero_expert = routing.experts >= self.router.config.num_experts
            y += (x * routing.weights.sum(-1, keepdims=True, where=is_zero_expert)).astype(x.dtype)
        if self.shared is not None:
            y += self.shared(x)
        return y, stats

    def update_bias(self, stats: RouterStats) -> None:
        """Call once per optimizer step, with the stats added over its micro-batches."""
        self.router.update_bias(stats)
