"""`route`: score, select, weigh, apply capacity, and sum what the losses need."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from moe_jax.documents import Documents, checked_segment_ids, find_documents
from moe_jax.errors import require_shape
from moe_jax.kernels.common import pick
from moe_jax.kernels.devices import device_class
from moe_jax.routing.assignment import Routing
from moe_jax.routing.capacity import survivors
from moe_jax.routing.checks import check_inputs
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.losses import balance_losses, count_experts, orthogonal_loss, sum_pools
from moe_jax.routing.quantile import no_quantiles, observe_quantiles
from moe_jax.routing.scores import SIGNED_SCORES, normalize
from moe_jax.routing.selection import Candidates
from moe_jax.routing.sparsemixer import sparsemixer
from moe_jax.routing.stats import RouterStats


def route(
    logits: Float[ArrayLike, "batch seq experts"],
    config: RouterConfig,
    *,
    bias: Float[ArrayLike, " experts"] | None = None,
    token_ids: Int[ArrayLike, "batch seq"] | None = None,
    hash_table: Int[ArrayLike, "vocab k"] | None = None,
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    replay: Int[ArrayLike, "batch seq k"] | None = None,
    kernel: Float[ArrayLike, "d_model experts"] | None = None,
    key: Array | None = None,
    train: bool = True,
) -> tuple[Routing, RouterStats]:
    """Chooses and weighs each token's experts.

    Args:
        bias: added to the keys of a top-k. It changes the choice, never the weights.
        token_ids, hash_table: for `select="hash"`. The default table is `(id + j) % experts`.
        segment_ids: 0 marks padding, which takes no expert and enters no sum.
        replay: experts to take instead of selecting. Their weights come from `logits`.
        kernel: the router's matrix, for the orthogonal loss.
        key: one key, or one per row. Needed only in training, by a router that draws noise.
    """
    logits = jnp.asarray(logits)
    segment_ids = checked_segment_ids(segment_ids, logits.shape[:2])
    given = logits, bias, token_ids, hash_table, segment_ids, replay, kernel
    arrays = [None if value is None else jnp.asarray(value) for value in given]
    check_inputs(config, *arrays)
    return _route(config, train, key, *arrays)


@partial(jax.jit, static_argnums=(0, 1))
def _route(config: RouterConfig, train: bool, *arrays: Any) -> tuple[Routing, RouterStats]:
    def run(key: Array | None, logits: Array, *inputs: Any) -> tuple[Routing, RouterStats]:
        bias, token_ids, hash_table, segment_ids, replay, kernel = inputs
        documents = find_documents(segment_ids, logits.shape[:2])
        ids = {"token_ids": token_ids, "hash_table": hash_table, "replay": replay}
        return route_tokens(
            config, logits, documents, bias=bias, kernel=kernel, key=key, train=train, **ids
        )

    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return run(*arrays)
    by_token = jax.P(*jax.typeof(arrays[1]).sharding.spec[:2])
    return jax.sharding.auto_axes(run, out_sharding=(by_token, jax.P()))(*arrays)


def route_tokens(
    config: RouterConfig,
    logits: Array,
    documents: Documents,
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
    scores = config.score_function(logits)
    require_shape("the score function's result", scores, logits.shape)
    token_ids, hash_table, replay = jax.tree.map(
        lambda ids: ids.astype(jnp.int32), (token_ids, hash_table, replay)
    )
    candidates = Candidates(
        config, logits, scores, documents, bias, token_ids, hash_table, key, train
    )

    selected, weights = _select(candidates, replay)
    if fill_gaps and replay is not None:
        # Where both agree, the selection's own weights may carry a gradient estimator.
        live, live_weights = _select(candidates, None)
        is_live = (selected < 0).all(-1, keepdims=True) | (selected == live).all(-1, keepdims=True)
        selected, weights = (
            jnp.where(is_live, live, selected),
            jnp.where(is_live, live_weights, weights),
        )
    if config.normalize:
        weights = _shares(weights, config)

    experts, slots, priority = selected, None, None
    if config.capacity:
        assignments = math.prod(documents.extent.shape) * config.top_k
        slots = config.capacity.slots(assignments, config.total_experts, train)
        room = jnp.full(config.total_experts, min(slots, assignments), jnp.int32)
        priority = config.capacity.priority
        kept = survivors(
            selected, weights, room, priority, documents=documents, key=key, train=train
        )
        experts, weights = jnp.where(kept, selected, -1), jnp.where(kept, weights, 0)
    if config.normalize_after_drop:
        weights = _shares(weights, config)

    weights = documents.nan_if_faulty(weights * config.scale)  # A fused softmax can lose a NaN.
    routing = Routing(experts, weights, selected, config.total_experts, slots, priority == "choice")
    return routing, _measure(candidates, selected, experts, kernel)


def count_routing(config: RouterConfig, routing: Routing, documents: Documents) -> RouterStats:
    """The stats of a routing that no router made: its global counts, and losses of zero."""

    def on_real_tokens(experts: Array) -> Array:
        valid = documents.real[..., None] & (experts >= 0) & (experts < config.total_experts)
        return jnp.where(valid, experts, -1).astype(jnp.int32)

    selected, kept = on_real_tokens(routing.selected), on_real_tokens(routing.experts)
    logits = documents.zero_padding(jnp.zeros((*documents.real.shape, config.total_experts)))
    candidates = Candidates(config, logits, logits, documents, None, None, None, None, False)
    stats = _measure(candidates, selected, kept, None)
    stats = jax.tree.map(lambda x: x if x.dtype.kind == "i" else jnp.zeros_like(x), stats)
    return dataclasses.replace(stats, quantiles=no_quantiles(config))


def _shares(weights: Array, config: RouterConfig) -> Array:
    if config.top_k > 1 or not config.straight_through:
        return normalize(weights)
    fixed = lax.stop_gradient(weights)
    return normalize(fixed) + (weights - fixed)


def _select(candidates: Candidates, replay: Array | None) -> tuple[Array, Array]:
    config = candidates.config
    chosen: Any = replay
    if replay is None:
        chosen = config.select_function(candidates)
    elif config.select == "sparsemixer":
        chosen = sparsemixer(candidates.logits, replay=replay)
    experts, weights = chosen if isinstance(chosen, tuple) else (chosen, None)
    experts = checkpoint_name(experts, "routing")  # So that remat can keep the top-k.
    require_shape("the selected experts", experts, (*candidates.real.shape, config.width))

    valid = candidates.real[..., None] & (experts >= 0) & (experts < config.total_experts)
    if weights is None and device_class() == "cpu":  # There `pick`'s gradient is not fused.
        weights = jnp.take_along_axis(candidates.scores, experts, axis=-1, mode="clip")
    elif weights is None:
        weights = pick(candidates.scores, experts)
    return jnp.where(valid, experts, -1).astype(jnp.int32), jnp.where(valid, weights, 0)


def _measure(
    candidates: Candidates, selected: Array, kept: Array, kernel: Array | None
) -> RouterStats:
    config, logits, documents = candidates.config, candidates.logits, candidates.documents
    # Signed scores are no distribution. They take no balance loss, but have an entropy.
    scores = jax.nn.softmax(logits) if config.score in SIGNED_SCORES else candidates.scores
    pools = sum_pools(config, selected, scores, documents)
    pool = jax.tree.map(lambda sums: sums.sum(0, dtype=sums.dtype), pools)

    balance_sums = jnp.zeros_like(pool.probabilities, shape=(3,))
    if config.loss_scope == "sequence":
        balance_sums = balance_losses(config, pools).sum(0)
    entropy = jax.scipy.special.entr(lax.stop_gradient(normalize(scores))).sum(-1)
    orthogonal = orthogonal_loss(kernel) if config.orthogonal_loss and kernel is not None else 0.0
    own = RouterStats(
        counts=count_experts(selected, config.total_experts)[0],
        dropped=jnp.sum(selected != kept),
        documents=documents.is_first.sum(),
        pool=pool,
        balance_sums=balance_sums,
        z_sum=jnp.sum(jax.nn.logsumexp(logits, axis=-1) ** 2, where=documents.real),
        orthogonal_sum=pool.tokens.astype(jnp.float32) * orthogonal,
        entropy_sum=jnp.sum(entropy, where=documents.real),
        quantiles=None,
        config=config,
    )
    stats = lax.psum(own, documents.extent.axes)
    if config.loss_scope == "micro_batch":
        balance_sums = balance_losses(config, stats.pool) * stats.pool.tokens
        stats = dataclasses.replace(stats, balance_sums=balance_sums)
    return dataclasses.replace(stats, quantiles=observe_quantiles(candidates))
