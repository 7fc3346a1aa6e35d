"""The Mixture-of-Experts layer."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.grouped_matmul import ExpertExtras, ExpertMatrices, SwiGLU
from moe_jax.kernels.grouped_matmul.api import apply_within
from moe_jax.kernels.grouped_matmul.mlp import Activation, gated, is_elementwise
from moe_jax.kernels.tags import tag
from moe_jax.layers.adapter import Adapter
from moe_jax.layers.basic import Linear, init_matrix, layer_input, model_cut
from moe_jax.layers.calling import call_layer
from moe_jax.layers.mlp import MLP
from moe_jax.layers.router import Router
from moe_jax.routing import RouterConfig, RouterStats, Routing
from moe_jax.sharding import Axes, Cut, Layout, Shard, ShardedModule, new_weight
from moe_jax.sharding.exchange import exchange_experts


class Experts(ShardedModule):
    """The routed experts' matrices, stacked."""

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        num_experts: int,
        *,
        biases: bool,
        activation: Activation,
        implementation: Implementation | None,
        **init: Any,
    ) -> None:
        experts = Cut("expert", num_experts, "num_experts")
        model, width = model_cut(d_model), Cut("tensor", d_expert, "d_expert")
        self.gate = init_matrix((num_experts, d_model, d_expert), (experts, model, width), **init)
        self.up = init_matrix((num_experts, d_model, d_expert), (experts, model, width), **init)
        self.down = init_matrix((num_experts, d_expert, d_model), (experts, width, model), **init)

        def bias(size: int, cut: Cut) -> nnx.Param | None:
            options = {name: init[name] for name in ("param_dtype", "axes")}
            shape, cuts = (num_experts, size), (experts, cut)
            return new_weight(None, shape, 0, cuts, **options) if biases else None

        self.gate_bias, self.up_bias = bias(d_expert, width), bias(d_expert, width)
        self.down_bias = bias(d_model, model)
        self.gate_adapter: Adapter | None = nnx.data(None)
        self.up_adapter: Adapter | None = nnx.data(None)
        self.down_adapter: Adapter | None = nnx.data(None)
        self.activation = activation
        self.implementation = implementation
        self.layer: Array | None = nnx.data(None)
        """Set while decoding, where the matrices stay stacked over layers."""

    def __call__(
        self, x: Float[Array, "batch seq d_model"], routing: Routing, layout: Layout
    ) -> Float[Array, "batch seq d_model"]:
        def apply(room: int, x: Array, experts: Array, weights: Array, own: Any) -> Array:
            options: Any = {"activation": self.activation, "implementation": self.implementation}
            return apply_within(room, x, experts, weights, *own, layer=self.layer, **options)

        tokens, experts, weights = (
            lax.collapse(a, 0, 2) for a in (x, routing.experts, routing.weights)
        )
        own = ExpertMatrices(self.gate[...], self.up[...], self.down[...]), self._extras()
        return exchange_experts(apply, tokens, experts, weights, own, layout).reshape(x.shape)

    def _extras(self) -> ExpertExtras:
        extras = ExpertExtras()
        biases: Any = self.gate_bias, self.up_bias, self.down_bias
        adapters: Any = self.gate_adapter, self.up_adapter, self.down_adapter
        if self.gate_bias is not None:
            extras = extras._replace(bias=ExpertMatrices(*(bias[...] for bias in biases)))
        if self.gate_adapter is not None:
            left, right = zip(*(adapter.factors for adapter in adapters), strict=True)
            extras = extras._replace(left=ExpertMatrices(*left), right=ExpertMatrices(*right))
        return extras


class MoE(nnx.Module):
    """A router, the experts it chooses from, and optional shared experts.

    Args:
        shared_experts: experts that every token passes through.
        d_shared: the width of each; None is `d_expert`.
        shared_gate: weigh their output by a learned sigmoid, not by 1.
        biases: add learned biases to the router's logits and the routed experts' projections.
        activation: `f(gate, up)`; or `f(gate)`, which is multiplied by `up`. It must be hashable.
        hash_table: each token id's experts, for `select="hash"`.
        dtype: of the computation and the output; None follows the input.
        axes: the roles of the mesh's axes, if it is not from `make_mesh`.
    """

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        config: RouterConfig,
        *,
        shared_experts: int = 0,
        d_shared: int | None = None,
        shared_gate: bool = False,
        biases: bool = False,
        activation: Activation = SwiGLU(),  # noqa: B008 (frozen)
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = SimpleNamespace(d_model=d_model, d_expert=d_expert, shared_experts=shared_experts)
        sizes.d_shared = d_expert if d_shared is None else d_shared
        require_integers(sizes, "d_model", "d_expert", "d_shared")
        require(shared_experts or not shared_gate, "shared_gate needs shared_experts")
        require_integers(sizes, "shared_experts", at_least=0)
        check_implementation(implementation)
        self.d_model, self.dtype, self.axes = d_model, dtype, axes
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}
        self.router = Router(d_model, config, hash_table=hash_table, logit_bias=biases, **init)
        self.shared_gate = Linear(d_model, 1, **init) if shared_gate else None
        init["activation"] = gated(activation)
        self.experts = Experts(
            d_model,
            d_expert,
            config.num_experts,
            biases=biases,
            implementation=implementation,
            **init,
        )
        self.shared = (
            MLP(d_model, shared_experts * sizes.d_shared, **init) if shared_experts else None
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
        x = layer_input(x, self.d_model, self.dtype)
        inputs = self.router.check_inputs(x, segment_ids, token_ids, replay, key, train)
        layout = Layout.of(self.axes).in_order()
        require(
            not layout.tensor or is_elementwise(self.experts.activation),
            "tensor parallelism splits an expert's width, so the activation must be elementwise",
        )
        return call_layer(MoE.on_shard, self, layout, x, segment_ids, **inputs)

    def on_shard(
        self, x: Array, shard: Shard, **router_inputs: Any
    ) -> tuple[Array, RouterStats, Array]:
        """The output, the stats and the selected experts."""
        x = shard.documents.zero_padding(x)
        routing, stats = self.router.on_shard(x, shard, **router_inputs)
        y = self.experts(x, routing, shard.layout)
        if self.router.config.zero_experts:
            is_zero_expert = routing.experts >= self.router.config.num_experts
            y += (x * routing.weights.sum(-1, keepdims=True, where=is_zero_expert)).astype(x.dtype)
        if self.shared is not None:
            shared = self.shared(x, shard.layout)
            if self.shared_gate is not None:
                shared *= nnx.sigmoid(self.shared_gate.in_float32(x)).astype(x.dtype)
            y += shared
        return tag(y, "combine"), stats, routing.selected

    def update_bias(self, stats: RouterStats) -> None:
        """Call once per optimizer step, with the stats added over its micro-batches."""
        self.router.update_bias(stats)
