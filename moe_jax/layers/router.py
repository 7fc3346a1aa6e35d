"""The router as a module: its matrix, its bias and its hash table."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require
from moe_jax.layers.basic import init_matrix
from moe_jax.routing import (
    RouterConfig,
    RouterStats,
    Routing,
    next_expert_bias,
    route,
    router_logits,
)
from moe_jax.routing.checks import check_hash_table


class ExpertBias(nnx.Variable):
    """Float32 state that a rule moves. It is no `nnx.Param`, so optimizers leave it alone."""


class HashTable(nnx.Variable):
    """The frozen experts of each token id."""


class Router(nnx.Module):
    def __init__(
        self,
        d_model: int,
        config: RouterConfig,
        *,
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.deterministic = False  # NNX's train() and eval() set this.
        self.kernel = init_matrix(rngs, (d_model, config.total_experts), param_dtype)
        zeros = jnp.zeros(config.total_experts, jnp.float32)
        self.bias = ExpertBias(zeros) if config.bias_update else None
        if hash_table is not None:
            require(config.select == "hash", f"select={config.select!r} reads no hash_table")
            hash_table = jnp.asarray(hash_table)
            check_hash_table(hash_table, config)
        self.hash_table = None if hash_table is None else HashTable(hash_table)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        *,
        segment_ids: Int[Array, "batch seq"] | None = None,
        token_ids: Int[Array, "batch seq"] | None = None,
        replay: Int[Array, "batch seq k"] | None = None,
        key: Array | None = None,
        train: bool | None = None,
    ) -> tuple[Routing, RouterStats]:
        train = not self.deterministic if train is None else train
        shared: dict[str, Any] = {"segment_ids": segment_ids, "key": key, "train": train}
        return route(
            router_logits(x, self.kernel[...], self.config, **shared),
            self.config,
            bias=None if self.bias is None else self.bias[...],
            token_ids=token_ids,
            hash_table=None if self.hash_table is None else self.hash_table[...],
            replay=replay,
            kernel=self.kernel[...],
            **shared,
        )

    def update_bias(self, stats: RouterStats) -> None:
        """Moves the bias, if there is one, by the stats of a whole optimizer step."""
        if self.bias is not None:
            self.bias[...] = next_expert_bias(self.bias[...], stats)
