"""The Mixture-of-Experts layer."""

import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.common import Implementation
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fp8 import Fp8
from moe_jax.kernels.grouped_matmul import ExpertExtras, ExpertMatrices, SwiGLU
from moe_jax.kernels.grouped_matmul.api import apply_within
from moe_jax.kernels.grouped_matmul.mlp import Activation, check_activation
from moe_jax.kernels.quantized import is_quantized
from moe_jax.kernels.tags import tag
from moe_jax.layers.layer import Init, Initializer, model_split
from moe_jax.layers.linear import Linear
from moe_jax.layers.lora import Adapter
from moe_jax.layers.mlp import MLP, require_splittable
from moe_jax.layers.router import RoutedLayer, Router
from moe_jax.routing import RouterConfig, RouterStats, Routing, count_routing
from moe_jax.sharding import Axes, Context, ShardedModule, Split
from moe_jax.sharding.dispatch import Plan, Round, combine, dispatch
from moe_jax.sharding.exchange.overlap import Visit
from moe_jax.sharding.exchange.rounds import in_rounds
from moe_jax.sharding.exchange.schedule import Schedule
from moe_jax.sharding.params import LogicalSharding, annotated, sharding_of


class MoE(RoutedLayer):
    """A sparse feed-forward layer: `y, stats = moe(x)`, where both are [..., d_model].

    A router sends each token to a few of the experts, and their outputs are weighted and added.
    `router`, `experts` and `shared` may be replaced by modules of your own.

    Args:
        shared_experts: experts that every token passes through.
        d_shared: the width of each; None is `d_expert`.
        shared_gate: weigh their output by a learned sigmoid, not by 1.
        d_latent: the routed experts work in a space of this width, between two projections.
        biases: add learned biases to the router's logits and the routed experts' projections.
        gated, activation: see `Experts`.
        hash_table: each token id's experts, for `select="hash"`.
        dtype, kernel_init, axes, implementation: see `Layer`.
    """

    full_precision = "router", "shared_gate"

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        config: RouterConfig,
        *,
        shared_experts: int = 0,
        d_shared: int | None = None,
        shared_gate: bool = False,
        d_latent: int | None = None,
        biases: bool = False,
        gated: bool = True,
        activation: Activation | None = None,
        hash_table: Int[ArrayLike, "vocab k"] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = SimpleNamespace(d_model=d_model, d_expert=d_expert, shared_experts=shared_experts)
        sizes.d_shared = d_expert if d_shared is None else d_shared
        sizes.d_latent = d_model if d_latent is None else d_latent
        require_integers(sizes, "d_model", "d_expert", "d_shared", "d_latent")
        require(shared_experts or not shared_gate, "shared_gate needs shared_experts")
        require_integers(sizes, "shared_experts", at_least=0)
        options: dict[str, Any] = {"param_dtype": param_dtype, "kernel_init": kernel_init}
        options |= {"axes": axes, "rngs": rngs}
        init = Init(**options)
        super().__init__(d_model, config, dtype=dtype, implementation=implementation, **options)
        self.router = Router(d_model, config, hash_table=hash_table, logit_bias=biases, **options)
        self.shared_gate = Linear(d_model, 1, init) if shared_gate else None
        options |= {"gated": gated, "activation": activation, "implementation": implementation}
        self.experts = Experts(
            sizes.d_latent, d_expert, config.num_experts, biases=biases, **options
        )
        options["activation"], width = self.experts.activation, shared_experts * sizes.d_shared
        self.shared = MLP(d_model, width, **options) if shared_experts else None
        self.latent_down = Linear(d_model, d_latent, init) if d_latent else None
        self.latent_up = Linear(d_latent, d_model, init) if d_latent else None

    def forward(self, x: Array, ctx: Context, cache: None) -> tuple[Array, RouterStats, None]:
        routing, stats = self.router(x, ctx) if ctx.routing is None else (ctx.routing, None)
        require(
            routing.num_experts in (None, total := self.config.total_experts),
            f"the routing is for {routing.num_experts} experts, and the layer has {total}",
        )
        if stats is None:  # A routing from elsewhere, which may not know of padding.
            real = ctx.documents.real[..., None]
            routing = jax.tree.map(lambda a: jnp.where(real, a, -(a.dtype.kind == "i")), routing)
            stats = count_routing(self.config, routing, ctx.documents)

        y = x if self.latent_down is None else self.latent_down(x)
        schedule = self._schedule(routing, ctx)
        y = in_rounds(_visit_experts, self.experts, y, routing, schedule)
        if ctx.layout.shares_tokens:  # No hop has added up the parts of the experts' width.
            y = ctx.layout.replace(tensor=schedule.tensor_axes).scatter_tokens(y)
        y = y if self.latent_up is None else self.latent_up(y)

        if self.config.zero_experts:
            is_zero_expert = routing.experts >= self.config.num_experts
            y += (x * routing.weights.sum(-1, keepdims=True, where=is_zero_expert)).astype(x.dtype)
        if self.shared is not None:
            shared, _ = self.shared(x, ctx)
            if self.shared_gate is not None:
                shared *= nnx.sigmoid(self.shared_gate.in_float32(x)).astype(x.dtype)
            y += shared
        return tag(y, "combine"), dataclasses.replace(stats, choices=routing.selected), None

    def update_bias(self, stats: RouterStats) -> None:
        """Loss-free balancing: call once per optimizer step, with its micro-batches' stats."""
        if hasattr(self.router, "update_bias"):
            self.router.update_bias(stats)

    def _schedule(self, routing: Routing, ctx: Context) -> Schedule:
        config, k = self.config, routing.experts.shape[-1]
        return Schedule(
            ctx.layout,
            tokens=routing.experts.size // k,
            k=k,
            mean_k=config.top_k if k == config.width else k,
            num_experts=config.num_experts,
            groups=config.groups,
            at_once=self.implementation == "reference" or is_batch_invariant(),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "experts":
            _split_by_expert(value, self.config.num_experts, self.axes)
        super().__setattr__(name, value)


def _visit_experts(experts: Any, routing: Routing, round: Round, x: Array) -> Visit:
    """At each `yield`, other chunks of tokens take their own next step."""
    rows, plan = dispatch(x, routing, round)  # To the experts' devices, and sorted by expert.
    rows = yield rows
    rows = yield experts(rows, plan)  # Grouped matmuls.
    yield combine(rows, plan).astype(x.dtype)  # Back again, weighted and added up.


class Experts(ShardedModule):
    """The routed experts: `rows = experts(rows, plan)`, between `dispatch` and `combine`.

    `gate` and `up` are [num_experts, d_model, d_expert], and `down` is the other way round.

    Args:
        gated: an expert is `activation(x @ gate, x @ up) @ down`, where an activation of one
            argument is applied to the gate and multiplied by up. A plain one has no gate, and
            is `activation(x @ up) @ down`.
        activation: any hashable function. None is SwiGLU, or GELU without a gate.
    """

    lora_target = "experts"

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        num_experts: int,
        *,
        gated: bool = True,
        biases: bool = False,
        activation: Activation | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer | None = None,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = (SwiGLU() if gated else jax.nn.gelu) if activation is None else activation
        check_activation(self.activation, gated)
        self.implementation, init = implementation, Init(rngs, param_dtype, kernel_init, axes)
        experts = Split("expert", num_experts, "num_experts")
        model, width = model_split(d_model), Split("tensor", d_expert, "d_expert")

        def projection(inputs: Split, outputs: Split) -> tuple[Any, Any]:
            splits = experts, inputs, outputs
            matrix = init.matrix(tuple(split.units for split in splits), splits)
            return matrix, init.zeros(matrix.shape[::2], splits[::2]) if biases else None

        absent: Any = None, None
        self.gate, self.gate_bias = projection(model, width) if gated else absent
        self.up, self.up_bias = projection(model, width)
        self.down, self.down_bias = projection(width, model)
        self.gate_adapter: Adapter | None = nnx.data(None)
        self.up_adapter: Adapter | None = nnx.data(None)
        self.down_adapter: Adapter | None = nnx.data(None)
        self.fp8: Fp8 | None = None

    @property
    def is_fused(self) -> bool:
        """Whether one kernel may sort, multiply and add up. A subclass's call sees sorted rows."""
        return type(self).__call__ is Experts.__call__

    def __call__(self, rows: Float[Array, "rows d"], plan: Plan) -> Float[Array, "rows d"]:
        return self._apply(rows, plan, self, None)

    def _apply(self, rows: Array, plan: Plan, stored: "Experts", layer: Array | None) -> Array:
        axes, ids, weights = plan.round.tensor_axes, plan.experts, plan.weights
        require_splittable(self.activation, self.gate is not None, axes)
        matrices, extras = stored._each("{}", lambda x: x.get_value()), ExpertExtras()
        if self.up_bias is not None:
            bias = self._each("{}_bias", lambda x: x[...])
            if axes:  # The devices' outputs get added up.
                bias = bias._replace(down=jnp.where(lax.axis_index(axes) == 0, bias.down, 0))
            extras = extras._replace(bias=bias)
        if self.up_adapter is not None:
            left, right = (self._each("{}_adapter", lambda x, i=i: x.factors[i]) for i in range(2))
            extras = extras._replace(left=left, right=right)
        if plan.group_sizes is not None:  # Each row is a token with one expert.
            stops = plan.group_sizes.cumsum()
            ids = jnp.searchsorted(stops, jnp.arange(len(rows)), "right")[:, None]
            weights = jnp.ones(ids.shape)
        options: Any = {"activation": self.activation}
        options["implementation"] = self.fp8 or self.implementation
        y = apply_within(
            plan.round.room, rows, ids, weights, matrices, extras, layer=layer, **options
        )
        return y if plan.group_sizes is None else lax.psum(y, axes)

    def _each(self, pattern: str, read: Any) -> ExpertMatrices:
        found: Any = (getattr(self, pattern.format(name)) for name in ExpertMatrices._fields)
        return ExpertMatrices._make(None if x is None else read(x) for x in found)

    def _in_stack(self, stack: "Experts", layer: Array, is_decoding: bool) -> Any:
        """Matrices that need no gradient are read from the stacked layers, and not from a copy."""
        is_frozen = self.up_adapter is not None or is_quantized(self.up.get_value())
        if is_decoding or (is_frozen and device_class() == "cpu"):
            return _StackedExperts(self, stack, layer)
        return self

    def _lora_slots(self) -> Iterator[tuple[Any, str, nnx.Param]]:
        for name in ExpertMatrices._fields:
            if getattr(self, name) is not None:
                yield self, f"{name}_adapter", getattr(self, name)


class _StackedExperts(NamedTuple):
    sliced: Experts
    stack: Experts
    layer: Array

    @property
    def is_fused(self) -> bool:
        return True

    def __call__(self, rows: Array, plan: Plan) -> Array:
        return self.sliced._apply(rows, plan, self.stack, self.layer)


def _split_by_expert(experts: nnx.Module, num_experts: int, axes: Axes | None) -> None:
    """In a module of the user's, a variable that starts with [num_experts] has one per expert."""
    for _, module in nnx.iter_modules(experts):
        for name, weight in list(vars(module).items()):
            is_new = isinstance(weight, nnx.Variable) and not sharding_of(weight)
            if is_new and weight.shape[:1] == (num_experts,):
                splits = Split("expert", num_experts, "num_experts"), *[None] * (weight.ndim - 1)
                sharding = LogicalSharding(splits, weight.shape, axes=axes)
                setattr(module, name, annotated(weight, sharding))
