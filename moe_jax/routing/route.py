"""From tokens to their experts and weights: gate, score, select, weigh, and apply capacity."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.documents import Documents, checked_segment_ids, find_documents
from moe_jax.errors import InputError, require, require_shape
from moe_jax.kernels.common import pick
from moe_jax.kernels.devices import device_class
from moe_jax.routing.bias import no_quantiles, observe_quantiles
from moe_jax.routing.candidates import Candidates, Stream, token_uniform
from moe_jax.routing.capacity import choice_order, queue_positions, survivors
from moe_jax.routing.config import RouterConfig, check_choices, check_hash_table
from moe_jax.routing.losses import RouterStats, measure
from moe_jax.routing.scores import gating_matmul, normalize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Each token's experts and their weights, [..., k]. Expert -1, with weight 0, means none."""

    experts: Int[Array, "*tokens k"]
    weights: Float[Array, "*tokens k"]
    selected: Int[Array, "*tokens width"] = None  # type: ignore[assignment]
    """The experts before any drop, as `replay` takes them. By default, `experts`."""
    num_experts: int | None = dataclasses.field(default=None, metadata={"static": True})
    capacity: int | None = dataclasses.field(default=None, metadata={"static": True})
    """A bound on any expert's load in the global batch; None if dropless."""
    slots_by_choice: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.selected is None:
            object.__setattr__(self, "selected", self.experts)

    def dense(self) -> Float[Array, "*tokens experts"]:
        """The weights as [..., experts], with zero for experts not taken."""
        return self._spread(self.weights, self.experts, 1)[..., 0]

    @standard_promotion()
    def slots(self) -> Int[Array, "*tokens k"]:
        """Each assignment's row in its expert's buffer, or -1: [..., k]."""
        order = choice_order(self.experts) * self.slots_by_choice
        return jnp.where(self.experts >= 0, queue_positions(self.experts, order), -1)

    def combine(self, capacity: int | None = None) -> Float[Array, "*tokens experts slots"]:
        """GShard's combine tensor: the weights as [..., experts, slots]. It is large.

        Dropless, there are as many slots as the largest load, which `jit` cannot know:
        pass `capacity` there. Assignments past it are left out.
        """
        return self._by_slot(self.weights, capacity)

    def dispatch(self, capacity: int | None = None) -> Bool[Array, "*tokens experts slots"]:
        """GShard's dispatch mask: [..., experts, slots], true at each assignment."""
        return self._by_slot(jnp.ones_like(self.weights), capacity) > 0

    def _by_slot(self, values: Array, capacity: int | None) -> Array:
        slots = self.slots()
        capacity = capacity or self.capacity
        if capacity is None:
            require(
                not isinstance(slots, jax.core.Tracer),
                "a dropless routing has no static number of slots: pass capacity= under jit",
            )
            capacity = int(slots.max()) + 1
        columns = jnp.where(slots < capacity, self.experts * capacity + slots, -1)
        return self._spread(values, columns, capacity)

    @standard_promotion()
    def _spread(self, values: Array, columns: Array, slots: int) -> Array:
        if self.num_experts is None:
            raise InputError("this view has a column per expert: pass Routing(..., num_experts=)")
        *tokens, _ = jnp.indices(columns.shape, sparse=True)
        zeros = jnp.zeros((*columns.shape[:-1], self.num_experts * slots), values.dtype)
        spread = zeros.at[*tokens, columns].add(values, mode="drop", wrap_negative_indices=False)
        return spread.reshape(*columns.shape[:-1], self.num_experts, slots)


@standard_promotion()
def router_logits(
    x: Float[Array, "*tokens d_model"],
    kernel: Float[Array, "d_model experts"],
    config: RouterConfig,
    *,
    segment_ids: Int[Array, "*tokens"] | None = None,
    key: Array | None = None,
    train: bool = True,
) -> Float[Array, "*tokens experts"]:
    """A router's logits [..., experts]: `x @ kernel` in `config.gate_dtype`, after any jitter."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    tokens = x.shape[:-1]

    def run(x: Array, kernel: Array, segment_ids: Any, key: Any) -> tuple[Array, None]:
        return gate(x, kernel, config, _documents(segment_ids, tokens), key, train), None

    return _on_any_mesh(run, x)(x, kernel, checked_segment_ids(segment_ids, tokens), key)[0]


@standard_promotion()
def gate(
    x: Array,
    kernel: Array,
    config: RouterConfig,
    documents: Documents,
    key: Array | None,
    train: bool,
) -> Array:
    """`router_logits` for one device's tokens."""
    input_dtype = x.dtype
    if train and config.jitter:
        noise = token_uniform(key, documents, Stream.JITTER, x.shape[-1]).reshape(x.shape)
        x *= 1 + config.jitter * (2 * noise - 1)
    if config.gate_dtype == "input":
        return x.astype(input_dtype) @ kernel.astype(input_dtype)
    return gating_matmul(x, kernel, config.gate_dtype)


@standard_promotion()
def route(
    logits: Float[ArrayLike, "*tokens experts"],
    config: RouterConfig,
    *,
    bias: Float[ArrayLike, " experts"] | None = None,
    token_ids: Int[ArrayLike, "*tokens"] | None = None,
    hash_table: Int[ArrayLike, "vocab k"] | None = None,
    segment_ids: Int[ArrayLike, "*tokens"] | None = None,
    replay: Int[ArrayLike, "*tokens width"] | None = None,
    kernel: Float[ArrayLike, "d_model experts"] | None = None,
    key: Array | None = None,
    train: bool = True,
) -> tuple[Routing, RouterStats]:
    """Chooses and weighs each token's experts, and returns them with the router's stats.

    Args:
        logits: [..., seq, experts], of any rank.
        bias: [experts], added to the keys of a top-k. It changes the choice, never the weights.
        token_ids, hash_table: for `select="hash"`. The default table is `(id + j) % experts`.
        segment_ids: [..., seq]. 0 marks padding, which takes no expert and enters no sum.
        replay: [..., seq, width] experts to take instead. Their weights come from `logits`.
        kernel: the router's matrix, for the orthogonal loss.
        key: one key, or one per sequence. Needed only in training, by a router that draws noise.
    """
    logits, experts = jnp.asarray(logits), config.total_experts
    require(logits.shape[-1:] == (experts,), f"logits must be [..., {experts}], got {logits.shape}")
    segment_ids = checked_segment_ids(segment_ids, logits.shape[:-1])
    bias, token_ids, hash_table, replay, kernel = (
        None if x is None else jnp.asarray(x) for x in (bias, token_ids, hash_table, replay, kernel)
    )
    require(
        kernel is not None or not config.orthogonal_loss,
        "orthogonal_loss is a function of the router's matrix: pass kernel=",
    )
    if bias is not None:
        require_shape("bias", bias, (experts,))
        require(config.selector.reads != "scores", f"select={config.select!r} reads no bias")
    if hash_table is not None:
        check_hash_table(hash_table, config)
    check_choices(config, logits.shape[:-1], token_ids, hash_table, segment_ids, replay)
    by_token = {"logits": logits, "token_ids": token_ids, "replay": replay}
    shared = {"bias": bias, "hash_table": hash_table, "kernel": kernel, "key": key}
    return _route(config, train, segment_ids, by_token, shared)


@partial(jax.jit, static_argnums=(0, 1))
def _route(config: RouterConfig, train: bool, *inputs: Any) -> tuple[Routing, RouterStats]:
    logits = inputs[1]["logits"]
    tokens = logits.shape[:-1]

    def run(segment_ids: Any, by_token: Any, shared: Any) -> tuple[Routing, RouterStats]:
        documents = _documents(segment_ids, tokens)
        batch = documents.real.shape
        by_token = jax.tree.map(lambda x: x.reshape(batch + x.shape[len(tokens) :]), by_token)
        routing, stats = route_tokens(
            config, documents=documents, train=train, **by_token, **shared
        )
        return jax.tree.map(lambda x: x.reshape(tokens + x.shape[2:]), routing), stats

    return _on_any_mesh(run, logits)(*inputs)


def _on_any_mesh(function: Any, x: Array) -> Any:
    """On Explicit axes, its first result lies as the tokens of `x` do, and its second is whole."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function
    spec = jax.P(*jax.typeof(x).sharding.spec[:-1])
    return jax.sharding.auto_axes(function, out_sharding=(spec, jax.P()))


def _documents(segment_ids: Array | None, tokens: tuple[int, ...]) -> Documents:
    """The last axis of `tokens` is the sequence, and all others are the batch."""
    shape = math.prod(tokens[:-1]), math.prod(tokens[-1:])
    return find_documents(None if segment_ids is None else segment_ids.reshape(shape), shape)


@standard_promotion()
def route_tokens(
    config: RouterConfig,
    logits: Array,
    documents: Documents,
    *,
    bias: Array | None = None,
    token_ids: Array | None = None,
    hash_table: Array | None = None,
    replay: Array | None = None,
    kernel: Array | None = None,
    key: Array | None = None,
    train: bool = True,
    fill_gaps: bool = False,
) -> tuple[Routing, RouterStats]:
    """`route` for one device's tokens. Capacity, Sinkhorn and stats span the global batch.

    With `fill_gaps`, a token that `replay` gives no expert selects its own.
    """
    logits = documents.zero_padding(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
    scores = config.scorer.function(logits)
    require_shape("the score function's result", scores, logits.shape)
    token_ids, hash_table, replay = jax.tree.map(
        lambda ids: ids.astype(jnp.int32), (token_ids, hash_table, replay)
    )
    candidates = Candidates(
        config, logits, scores, documents, bias, token_ids, hash_table, key, train
    )

    selected, weights = _select(candidates, replay)
    if fill_gaps and replay is not None:
        live, live_weights = _select(candidates, None)
        live, live_weights = _widen(live, config, -1), _widen(live_weights, config, 0)
        # Where both agree, the selection's own weights may carry a gradient estimator.
        is_live = _gaps(candidates, selected) | (selected == live).all(-1, keepdims=True)
        selected = jnp.where(is_live, live, selected)
        weights = jnp.where(is_live, live_weights, weights)
    if config.normalize:
        weights = _shares(weights, config)

    experts, slots, by_choice = selected, None, False
    if config.capacity:
        kept, slots = survivors(candidates, selected, weights)
        experts, weights = jnp.where(kept, selected, -1), jnp.where(kept, weights, 0)
        by_choice = config.capacity.priority == "choice"
    elif config.selector.max_load and replay is None:
        slots = config.selector.max_load(candidates)
    if config.normalize_after_drop:
        weights = _shares(weights, config)

    weights = documents.nan_if_faulty(weights * config.scale)  # A fused softmax can lose a NaN.
    choices = _widen(selected, config, -1)
    stats = measure(candidates, selected, experts, kernel)
    return (
        Routing(experts, weights, choices, config.total_experts, slots, by_choice),
        dataclasses.replace(stats, quantiles=observe_quantiles(candidates)),
    )


@standard_promotion()
def count_routing(config: RouterConfig, routing: Routing, documents: Documents) -> RouterStats:
    """The stats of a routing that no router made: its global counts, and losses of zero."""
    logits = documents.zero_padding(jnp.zeros((*documents.real.shape, config.total_experts)))
    candidates = Candidates(config, logits, logits, documents)
    selected, kept = (_valid(candidates, ids) for ids in (routing.selected, routing.experts))
    stats = measure(candidates, selected, kept, None)
    stats = jax.tree.map(lambda x: x if x.dtype.kind == "i" else jnp.zeros_like(x), stats)
    return dataclasses.replace(stats, quantiles=no_quantiles(config))


def _select(candidates: Candidates, replay: Array | None) -> tuple[Array, Array]:
    config, selector = candidates.config, candidates.config.selector
    chosen: Any = replay
    if replay is None:
        chosen = selector(candidates)
    elif selector.weigh_replay:
        chosen = replay, selector.weigh_replay(candidates, replay)
    experts, weights = chosen if isinstance(chosen, tuple) else (chosen, None)
    experts = checkpoint_name(experts, "routing")  # So that remat can keep the top-k.
    width = config.top_k if experts.shape[-1:] == (config.top_k,) else config.width
    require_shape("the selected experts", experts, (*candidates.real.shape, width))

    if weights is None and device_class() == "cpu":  # There `pick`'s gradient is not fused.
        weights = jnp.take_along_axis(candidates.scores, experts, axis=-1, mode="clip")
    elif weights is None:
        weights = pick(candidates.scores, experts)
    experts = _valid(candidates, experts)
    return experts, jnp.where(experts >= 0, weights, 0)


def _valid(candidates: Candidates, experts: Array) -> Array:
    """-1 on padding, and for an id that is no expert's."""
    in_range = (experts >= 0) & (experts < candidates.config.total_experts)
    return jnp.where(candidates.real[..., None] & in_range, experts, -1).astype(jnp.int32)


def _widen(x: Array, config: RouterConfig, fill: int) -> Array:
    missing = config.width - x.shape[-1]
    return jnp.pad(x, ((0, 0), (0, 0), (0, missing)), constant_values=fill) if missing else x


def _gaps(candidates: Candidates, replayed: Array) -> Bool[Array, "batch #seq 1"]:
    """Where a replay says nothing. If a token may have no expert, only a whole sequence can."""
    if candidates.config.selector.width is None:
        return (replayed < 0).all(-1, keepdims=True)
    given = (replayed >= 0).sum((1, 2), keepdims=True)
    return lax.psum(given, candidates.documents.extent.row_axes) == 0


def _shares(weights: Array, config: RouterConfig) -> Array:
    if config.top_k > 1 or not config.straight_through:
        return normalize(weights)
    fixed = lax.stop_gradient(weights)
    return normalize(fixed) + (weights - fixed)
