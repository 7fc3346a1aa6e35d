"""The language-modelling loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.documents import find_documents
from moe_jax.errors import require_shape
from moe_jax.kernels.chunks import even_chunk
from moe_jax.kernels.common import pad_axis, round_up
from moe_jax.models.block import Tokens
from moe_jax.models.decoder import Decoder
from moe_jax.models.stack import join_stats, stack_stats
from moe_jax.models.stats import ModelStats, TargetLoss, Totals
from moe_jax.routing import RouterTotals

LOGIT_ROWS = 512
"""Tokens whose logits exist at one time."""


def lm_loss(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    loss_mask: Bool[ArrayLike, "batch seq"] | None = None,
    key: Array | None = None,
    totals: Totals | None = None,
) -> tuple[Float[Array, ""], ModelStats]:
    """Mean next-token cross-entropy, plus the weighted router, indexer and MTP losses.

    Args:
        loss_mask: true at the tokens to predict. A document's first token is never one.
        totals: `count_totals` summed over a step's micro-batches. Their losses and
            gradients then add up to those of the whole batch.
    """
    return _lm_loss(model, model.check_tokens(tokens, segment_ids, key), loss_mask, totals)


def count_totals(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    loss_mask: Bool[ArrayLike, "batch seq"] | None = None,
    key: Array | None = None,
) -> Totals:
    """One micro-batch's part of `totals`.

    This runs the model forward only if a balance loss pools over the whole batch.
    """
    return _count_totals(model, model.check_tokens(tokens, segment_ids, key), loss_mask)


def token_logprobs(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    key: Array | None = None,
) -> Float[Array, "batch seq-1"]:
    """The log-probability of `tokens[:, 1:]`; 0 on padding and at a document's first token."""
    return score_tokens(model, tokens, segment_ids, key=key)[0]


def score_tokens(
    model: Decoder,
    tokens: Int[ArrayLike, "batch seq"],
    segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    *,
    key: Array | None = None,
) -> tuple[Float[Array, "batch seq-1"], Bool[Array, "batch seq-1"], ModelStats]:
    """`token_logprobs`, which of them are targets, and the layers' stats."""
    return _score_tokens(model, model.check_tokens(tokens, segment_ids, key))


@jax.jit
def _lm_loss(
    model: Decoder, tokens: Tokens, loss_mask: Any, totals: Totals | None
) -> tuple[Array, ModelStats]:
    def target_loss(hidden: Array, ahead: int) -> TargetLoss:
        scored = _has_target(tokens, ahead, loss_mask)
        logprobs = _logprobs(model, hidden, _ahead(tokens.ids, ahead))
        return TargetLoss(-logprobs.sum(where=scored), scored.sum(dtype=jnp.int32))

    residual, layer_stats = model.residual(tokens)
    next_token, mtp = target_loss(model.readout(residual), 1), None
    if model.mtp is not None and model.config.trains_mtp:
        shifted = _shifted(tokens)
        predict: Any = type(model.mtp).__call__
        predict = jax.checkpoint(predict) if model.layers.remat else predict
        hidden, own = predict(model.mtp, residual, model.embed(shifted.ids), shifted)
        mtp = target_loss(hidden, 2)
        layer_stats = join_stats([layer_stats, stack_stats([own._replace(indexer=None)])])
    stats = ModelStats(*layer_stats, next_token, mtp)

    if totals is None:
        totals = _plain_totals(model, tokens, loss_mask)._replace(router=None)
    loss = next_token.total / jnp.maximum(totals.targets, 1)
    if mtp is not None:
        loss += model.config.mtp_loss * mtp.total / jnp.maximum(totals.mtp_targets, 1)
    if stats.router is not None:
        loss += stats.router.loss(totals.router)
    if (indexer := stats.indexer) is not None:
        loss += indexer.coefficient * indexer.kl_sum.sum() / jnp.maximum(totals.tokens, 1)
    return loss, stats


@jax.jit
def _count_totals(model: Decoder, tokens: Tokens, loss_mask: Any) -> Totals:
    totals, router = _plain_totals(model, tokens, loss_mask), model.config.router
    if router.has_balance_loss and router.loss_scope in ("batch", "all_layers"):
        # Only the counts are used, so the compiler drops the head.
        stats = _lm_loss(model, tokens, loss_mask, None)[1].router
        return totals._replace(router=stats and lax.stop_gradient(stats.totals))
    return totals


def _plain_totals(model: Decoder, tokens: Tokens, loss_mask: Any) -> Totals:
    """The counts that need no forward pass."""

    def count(tokens: Tokens) -> Array:
        documents = find_documents(tokens.segment_ids, tokens.ids.shape)
        return jnp.stack([documents.real.sum(), documents.is_first.sum()])

    own = count(tokens)
    layers = [own for spec in model.config.layer_specs() if spec.router]
    if model.config.trains_mtp:
        layers.append(count(_shifted(tokens)))
    return Totals(
        tokens=own[0],
        targets=_has_target(tokens, 1, loss_mask).sum(),
        mtp_targets=_has_target(tokens, 2, loss_mask).sum(),
        router=RouterTotals(*jnp.stack(layers).T) if layers else None,
    )


@jax.jit
def _score_tokens(model: Decoder, tokens: Tokens) -> tuple[Array, Array, ModelStats]:
    residual, stats = model.residual(tokens)
    logprobs = _logprobs(model, model.readout(residual), _ahead(tokens.ids, 1))
    is_target = _has_target(tokens, 1)
    return jnp.where(is_target, logprobs, 0)[:, :-1], is_target[:, :-1], ModelStats(*stats)


def _ahead(x: Array, steps: int) -> Array:
    return pad_axis(x[:, steps:], 1, x.shape[1])


def _has_target(tokens: Tokens, ahead: int, loss_mask: Any = None) -> Bool[Array, "batch seq"]:
    """Whether the token `ahead` places later is in the same document, and is scored."""
    is_target = find_documents(tokens.segment_ids, tokens.ids.shape).position >= ahead
    if loss_mask is not None:
        loss_mask = jnp.asarray(loss_mask)
        require_shape("loss_mask", loss_mask, is_target.shape)
        is_target &= loss_mask != 0
    return _ahead(is_target, ahead)


def _shifted(tokens: Tokens) -> Tokens:
    """What the MTP block sees: the next token, or padding where a document has none."""
    start = find_documents(tokens.segment_ids, tokens.ids.shape).start
    segment_ids = jnp.where(_has_target(tokens, 1), start + 1, 0)
    return Tokens(_ahead(tokens.ids, 1), segment_ids, tokens.row_keys)


def _logprobs(
    model: Decoder, hidden: Float[Array, "batch seq d_model"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq"]:
    rows = even_chunk(targets.size, LOGIT_ROWS)

    def in_chunks(x: Array) -> Array:
        flat = pad_axis(lax.collapse(x, 0, 2), 0, round_up(targets.size, rows))
        return flat.reshape(-1, rows, *x.shape[2:])

    @jax.checkpoint
    def chunk_logprobs(chunk: tuple[Array, Array]) -> Array:
        logits = model.logits(chunk[0])
        chosen = jnp.take_along_axis(logits, chunk[1][:, None], axis=-1)[:, 0]
        return chosen - jax.nn.logsumexp(logits, axis=-1)

    logprobs = lax.map(chunk_logprobs, (in_chunks(hidden), in_chunks(targets)))
    return logprobs.ravel()[: targets.size].reshape(targets.shape)
