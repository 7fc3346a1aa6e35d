"""The router as a module: its matrix, its bias and its hash table."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_ids, require_shape
from moe_jax.layers.layer import Init, Layer
from moe_jax.routing import (
    RouterConfig,
    RouterStats,
    Routing,
    check_choices,
    check_hash_table,
    gate,
    next_expert_bias,
    route_tokens,
)
from moe_jax.sharding import Context


class ExpertBias(nnx.Variable):
    """The [experts] float32 bias of loss-free balancing. Optimizers leave it alone."""


class HashTable(nnx.Variable):
    """The frozen [vocab, top_k] experts of each token id."""


class NoiseSource(nnx.Module):
    """Keeps the `noise` stream of the `Rngs` that a module was made with, if they have one."""

    def _keep_noise(self, rngs: nnx.Rngs) -> None:
        self.deterministic = False  # NNX's train() and eval() set this.
        self.noise = rngs.noise.fork() if "noise" in rngs else None

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: if True, routers run in evaluation mode, without noise.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _next_key(self, train: bool | None = None) -> Array | None:
        is_training = not self.deterministic if train is None else train
        return self.noise() if self.noise is not None and is_training else None


class RoutedLayer(Layer):
    """The call that `Router` and `MoE` share."""

    is_tokenwise = True

    def __call__(
        self,
        x: Float[ArrayLike, "*tokens d_model"],
        segment_ids: Int[ArrayLike, "*tokens"] | Context | None = None,
        *,
        token_ids: Int[ArrayLike, "*tokens"] | None = None,
        routing: Routing | None = None,
        replay: Int[ArrayLike, "*tokens k"] | None = None,
        record: bool = False,
        key: Array | None = None,
        rngs: nnx.Rngs | None = None,
        train: bool | None = None,
    ) -> tuple[Any, RouterStats]:
        """Returns the output, which is zero on padding, and the router's stats.

        Args:
            segment_ids: 0 on padding. A layer or model that holds this one passes its `Context`.
            routing: your own experts and weights, each [..., k], in place of the router's.
            replay: the experts to take. The router still weighs them.
            record: put the experts in `stats.choices`.
            key, rngs: for a router's noise, in place of the `noise` stream that it was made with.
            train: None follows `train()`, `eval()` and `nnx.view`.
        """
        token_ids, replay = (None if a is None else jnp.asarray(a) for a in (token_ids, replay))
        if not isinstance(segment_ids, Context):
            router: Any = getattr(self, "router", self)
            tokens = jnp.shape(x)[:-1]
            table = None if getattr(router, "hash_table", None) is None else router.hash_table[...]
            config = getattr(router, "config", self.config)
            check_choices(config, tokens, token_ids, table, segment_ids, replay)
            if routing is not None:
                require(replay is None, "pass routing= or replay=, not both")
                routing = _checked(routing, tokens, self.config)
            if key is None and rngs is not None:
                key = rngs.noise()
            elif key is None and hasattr(router, "_next_key"):
                key = router._next_key(train)
        by_token = {"token_ids": token_ids, "replay": replay, "routing": routing}
        return self._call(x, segment_ids, by_token, key=key, train=train, record=record)


class Router(RoutedLayer, NoiseSource):
    """Chooses and weighs experts: `routing, stats = router(x)`, with `x` of [..., d_model].

    Args:
        hash_table: each token id's experts, for `select="hash"`.
        logit_bias: add a learned bias to the logits.
        options: `Layer`'s keyword arguments.
    """

    def __init__(
        self,
        d_model: int,
        config: RouterConfig,
        *,
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        logit_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(d_model, config, **options)
        zeros = jnp.zeros(config.total_experts, jnp.float32)
        self.logit_bias = nnx.Param(zeros.astype(self.kernel.dtype)) if logit_bias else None
        self.bias = ExpertBias(zeros) if config.bias_update else None
        if hash_table is not None:
            require(config.reads_token_ids, f"select={config.select!r} reads no hash_table")
            check_hash_table(hash_table := jnp.asarray(hash_table), config)
        self.hash_table = None if hash_table is None else HashTable(hash_table)

    def create_weights(self, init: Init) -> None:
        self.kernel = init.matrix((self.d_model, self.config.total_experts), exact=True)
        self._keep_noise(init.rngs)

    @jax.named_scope("router")
    def forward(self, x: Array, ctx: Context, cache: None) -> tuple[Routing, RouterStats, None]:
        require(ctx.routing is None, "routing= takes the place of a router: pass it to the MoE")
        train = not self.deterministic if ctx.train is None else ctx.train
        documents, kernel = ctx.documents, self.kernel[...]
        logits = gate(x, kernel, self.config, documents, ctx.keys, train)
        if self.logit_bias is not None:
            logits += self.logit_bias[...]
        routing, stats = route_tokens(
            self.config,
            logits,
            documents,
            bias=None if self.bias is None else self.bias[...],
            token_ids=jax.tree.map(ctx.layout.shards.take, ctx.token_ids),
            hash_table=None if self.hash_table is None else self.hash_table[...],
            replay=ctx.replay,
            kernel=kernel,
            key=ctx.keys,
            train=train,
            fill_gaps=ctx.fill_gaps,
        )
        return routing, dataclasses.replace(stats, choices=routing.selected), None

    def update_bias(self, stats: RouterStats) -> None:
        """Moves the bias, if there is one, by the stats of a whole optimizer step."""
        if self.bias is not None:
            self.bias[...] = next_expert_bias(self.bias[...], stats)


def _checked(routing: Routing, tokens: tuple[int, ...], config: RouterConfig) -> Routing:
    require(isinstance(routing, Routing), "routing must be a Routing(experts, weights)")
    routing = jax.tree.map(jnp.asarray, routing)
    require_shape("routing.experts", routing.experts, (*tokens, *routing.experts.shape[-1:]))
    require_shape("routing.weights", routing.weights, routing.experts.shape)
    require_ids("routing.experts", routing.experts, config.total_experts, start=-1)
    experts, selected = (ids.astype(jnp.int32) for ids in (routing.experts, routing.selected))
    weights = routing.weights.astype(jnp.float32)
    return dataclasses.replace(routing, experts=experts, weights=weights, selected=selected)
