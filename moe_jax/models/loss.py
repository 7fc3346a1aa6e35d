"""The language-modelling loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import require_shape
from moe_jax.kernels.common import pad_axis
from moe_jax.models.block import LayerStats, Tokens
from moe_jax.models.decoder import Decoder
from moe_jax.models.remat import recomputed
from moe_jax.models.selections import Selections
from moe_jax.models.stack import join_stats, stack_stats
from moe_jax.models.stats import ModelStats, TargetLoss, Totals
from moe_jax.routing import RouterTotals
from moe_jax.sharding import Results, place


def lm_loss(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    loss_mask: Bool[ArrayLike, "batch seq"] | None = None,
    replay: Selections | ArrayLike | None = None,
    key: Array | None = None,
    totals: Totals | None = None,
) -> tuple[Float[Array, ""], ModelStats]:
    """Mean next-token cross-entropy, plus the weighted router, indexer and MTP losses.

    Args:
        loss_mask: true at the tokens to predict. A document's first token is never one.
        replay: recorded choices to take instead of selecting.
        totals: `count_totals` summed over a step's micro-batches. Their losses and
            gradients then add up to those of the whole batch.
    """
    inputs: dict[str, Any] = {"by_row": _mask(loss_mask, tokens), "shared": {"totals": totals}}
    return model.run(_lm_loss, tokens, segment_ids, key, replay=replay, **inputs).shared


def count_totals(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    loss_mask: Bool[ArrayLike, "batch seq"] | None = None,
    replay: Selections | ArrayLike | None = None,
    key: Array | None = None,
) -> Totals:
    """One micro-batch's part of `totals`.

    This runs the model forward only if a balance loss pools over the whole batch.
    """
    return model.run(
        _count_totals, tokens, segment_ids, key, replay=replay, by_row=_mask(loss_mask, tokens)
    ).shared


def token_logprobs(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    replay: Selections | ArrayLike | None = None,
    key: Array | None = None,
) -> Float[Array, "batch seq-1"]:
    """The log-probability of `tokens[:, 1:]`; 0 on padding and at a document's first token."""
    return score_tokens(model, tokens, segment_ids, replay=replay, key=key)[0]


def score_tokens(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    replay: Selections | ArrayLike | None = None,
    key: Array | None = None,
) -> tuple[Float[Array, "batch seq-1"], Bool[Array, "batch seq-1"], ModelStats]:
    """`token_logprobs`, which of them are targets, and the layers' stats."""
    results = model.run(_score_tokens, tokens, segment_ids, key, replay=replay)
    logprobs, is_target = map(_without_last, results.by_token)
    return logprobs, is_target, results.shared


def _mask(loss_mask: Any, tokens: Any) -> dict[str, Any]:
    if loss_mask is not None:
        require_shape("loss_mask", loss_mask := jnp.asarray(loss_mask), np.shape(tokens))
    return {"loss_mask": loss_mask}


def _without_last(x: Array) -> Array:
    if jax.sharding.get_abstract_mesh().explicit_axes:  # No mesh divides the shorter rows.
        x = place(x, jax.P(jax.typeof(x).sharding.spec[0]))
    return x[:, :-1]


def _lm_loss(model: Decoder, tokens: Tokens, loss_mask: Any, totals: Totals | None) -> Results:
    layout = tokens.shard.layout
    residual, layer_stats = model.residual(tokens)
    head = model.head_on(layout)

    def target_loss(hidden: Array, ahead: int) -> TargetLoss:
        scored = layout.pieces.take(_has_target(tokens, ahead, loss_mask))
        logprob = head.summed_logprobs(hidden, _ahead(tokens.rows, ahead), scored)
        own = TargetLoss(-logprob, scored.sum(dtype=jnp.int32))
        return lax.psum(own, layout.axes)

    next_token, mtp = target_loss(model.readout(residual, layout), 1), None
    if model.mtp is not None and model.config.trains_mtp:
        shifted = _shifted(tokens)
        predict = recomputed(type(model.mtp).__call__, model.layers.remat)
        hidden, own = predict(model.mtp, residual, model.embed(shifted), shifted)
        mtp = target_loss(hidden, 2)
        layer_stats = join_stats([layer_stats, stack_stats([LayerStats(own.router, None)])])
    stats = ModelStats(layer_stats.router, layer_stats.indexer, next_token, mtp)

    if totals is None:
        totals = _plain_totals(model, tokens, loss_mask)._replace(router=None)
    loss = next_token.total / jnp.maximum(totals.targets, 1)
    if mtp is not None:
        loss += model.config.mtp_loss * mtp.total / jnp.maximum(totals.mtp_targets, 1)
    if stats.router is not None:
        loss += stats.router.loss(totals.router)
    if (indexer := stats.indexer) is not None:
        loss += indexer.coefficient * indexer.kl_sum.sum() / jnp.maximum(totals.tokens, 1)
    return Results(shared=(loss, stats))


def _count_totals(model: Decoder, tokens: Tokens, loss_mask: Any) -> Results:
    totals, router = _plain_totals(model, tokens, loss_mask), model.config.router
    if router and router.has_balance_loss and router.loss_scope in ("batch", "all_layers"):
        # Only the counts are used, so the compiler drops the head.
        stats = _lm_loss(model, tokens, loss_mask, None).shared[1].router
        totals = totals._replace(router=stats and lax.stop_gradient(stats.totals))
    return Results(shared=totals)


def _plain_totals(model: Decoder, tokens: Tokens, loss_mask: Any) -> Totals:
    """The counts that need no forward pass."""

    def count(tokens: Tokens) -> Array:
        return jnp.stack([tokens.shard.rows.real.sum(), tokens.shard.rows.is_first.sum()])

    own = count(tokens)
    layers = [own for spec in model.config.layer_specs() if spec.router]
    if model.config.trains_mtp and model.config.router:
        layers.append(count(_shifted(tokens)))
    of_rows = Totals(
        tokens=own[0],
        targets=_has_target(tokens, 1, loss_mask).sum(),
        mtp_targets=_has_target(tokens, 2, loss_mask).sum(),
        router=RouterTotals(*jnp.stack(layers).T) if layers else None,
    )
    return lax.psum(of_rows, tokens.shard.layout.rows)


def _score_tokens(model: Decoder, tokens: Tokens) -> Results:
    layout = tokens.shard.layout
    residual, stats = model.residual(tokens)
    hidden = model.readout(residual, layout)
    logprobs = model.head_on(layout).logprobs(hidden, _ahead(tokens.rows, 1))
    is_target = layout.pieces.take(_has_target(tokens, 1))
    by_token = jnp.where(is_target, logprobs, 0), is_target
    return Results(by_token, shared=ModelStats(stats.router, stats.indexer))


def _ahead(x: Array, steps: int) -> Array:
    return pad_axis(x[:, steps:], 1, x.shape[1])


def _has_target(tokens: Tokens, ahead: int, loss_mask: Any = None) -> Bool[Array, "batch seq"]:
    """Whether the token `ahead` places later is in the same document, and is scored."""
    is_target = tokens.shard.rows.position >= ahead
    if loss_mask is not None:
        is_target &= pad_axis(loss_mask != 0, 1, is_target.shape[1])
    return _ahead(is_target, ahead)


def _shifted(tokens: Tokens) -> Tokens:
    """What the MTP block sees: the next token, or padding where a document has none."""
    segment_ids = jnp.where(_has_target(tokens, 1), tokens.shard.rows.start + 1, 0)
    return Tokens(_ahead(tokens.rows, 1), tokens.shard.with_segments(segment_ids), tokens.row_keys)
