"""The router as a module: its matrix, its bias and its hash table."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require
from moe_jax.layers.basic import init_matrix, layer_input
from moe_jax.layers.calling import call_layer
from moe_jax.routing import (
    RouterConfig,
    RouterStats,
    Routing,
    check_choices,
    check_hash_table,
    gate,
    next_expert_bias,
    route_tokens,
    row_keys,
)
from moe_jax.sharding import Axes, Layout, Shard, ShardedModule


class ExpertBias(nnx.Variable):
    """Float32 state that a rule moves. It is no `nnx.Param`, so optimizers leave it alone."""


class HashTable(nnx.Variable):
    """The frozen experts of each token id."""


class Router(ShardedModule):
    def __init__(
        self,
        d_model: int,
        config: RouterConfig,
        *,
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        logit_bias: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.d_model, self.config, self.axes = d_model, config, axes
        self.deterministic = False  # NNX's train() and eval() set this.
        self.kernel = init_matrix(
            (d_model, config.total_experts),
            param_dtype=param_dtype,
            axes=axes,
            rngs=rngs,
            exact=True,
        )
        zeros = jnp.zeros(config.total_experts, jnp.float32)
        self.logit_bias = nnx.Param(jnp.zeros_like(zeros, param_dtype)) if logit_bias else None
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
        x = layer_input(x, self.d_model)
        inputs = self.check_inputs(x, segment_ids, token_ids, replay, key, train)
        layout = Layout.of(self.axes).in_order()
        return call_layer(Router.on_shard, self, layout, x, segment_ids, **inputs)

    def check_inputs(
        self, x: Array, segment_ids: Any, token_ids: Any, replay: Any, key: Any, train: bool | None
    ) -> dict[str, Any]:
        """Refuses bad values while they can still be seen, and sorts them for `call_layer`."""
        token_ids, replay = (
            None if ids is None else jnp.asarray(ids) for ids in (token_ids, replay)
        )
        check_choices(self.config, x.shape[:2], token_ids, self._table, segment_ids, replay)
        return {
            "by_token": {"token_ids": token_ids, "replay": replay},
            "by_row": {"key": None if key is None else row_keys(key, len(x))},
            "train": train,
        }

    @jax.named_scope("router")
    def on_shard(
        self,
        x: Float[Array, "batch seq d_model"],
        shard: Shard,
        *,
        token_ids: Array | None = None,
        replay: Array | None = None,
        key: Array | None = None,
        train: bool | None = None,
        fill_gaps: bool = False,
    ) -> tuple[Routing, RouterStats]:
        train = not self.deterministic if train is None else train
        config, documents, kernel = self.config, shard.documents, self.kernel[...]
        bias = None if self.bias is None else self.bias[...]
        logits = gate(x, kernel, config, documents, key, train)
        if self.logit_bias is not None:
            logits += self.logit_bias[...]
        inputs = bias, token_ids, self._table, replay, kernel, key
        return route_tokens(config, logits, documents, *inputs, train, fill_gaps)

    @property
    def _table(self) -> Array | None:
        return None if self.hash_table is None else self.hash_table[...]

    def update_bias(self, stats: RouterStats) -> None:
        """Moves the bias, if there is one, by the stats of a whole optimizer step."""
        if self.bias is not None:
            self.bias[...] = next_expert_bias(self.bias[...], stats)
