"""A model's loss on a corpus."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from flax import nnx

from moe_jax.data.corpus import Batch
from moe_jax.models.decoder import Decoder
from moe_jax.models.loss import score_tokens
from moe_jax.sharding import replicated


class Evaluation(NamedTuple):
    row_sums: np.ndarray
    """Cross-entropy in nats, summed over each row's targets."""
    row_targets: np.ndarray
    captured: float | None
    """The share of dense attention's mass that the indexers select, where they choose."""

    @property
    def loss(self) -> float:
        return float(self.row_sums.sum() / max(self.row_targets.sum(), 1))

    def metrics(self) -> dict[str, float]:
        metrics = {"eval_loss": self.loss} if self.row_targets.any() else {}
        return metrics if self.captured is None else metrics | {"indexer_captured": self.captured}


def evaluate(model: Decoder, batches: Iterable[Batch]) -> Evaluation:
    model = nnx.clone(model)  # Shares the arrays, and leaves the caller's mode alone.
    model.eval()
    model.set_attributes(measure_capture=True, raise_if_not_found=False)
    sums, targets, indexer = [], [], None
    for batch in batches:
        logprobs, is_target, stats = replicated(
            score_tokens(model, batch.tokens, batch.segment_ids)
        )
        scored = np.asarray(is_target) & (
            True if batch.loss_mask is None else batch.loss_mask[:, 1:]
        )
        sums.append(-np.asarray(logprobs).sum(1, dtype=np.float64, where=scored))
        targets.append(scored.sum(1))
        if stats.indexer is not None:
            indexer = stats.indexer if indexer is None else indexer + stats.indexer
    captured = float(indexer.captured) if indexer and indexer.choosing_tokens.any() else None
    return Evaluation(np.concatenate(sums), np.concatenate(targets), captured)
