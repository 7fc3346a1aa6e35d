"""A model's loss on a corpus, and which data `moe-jax eval` scores."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from flax import nnx

from moe_jax.data.config import DataConfig
from moe_jax.data.packing.corpus import Batch, Corpus
from moe_jax.data.tokenizing import format1
from moe_jax.data.tokenizing.tokenizer import Tokenizer
from moe_jax.data.tokenizing.write import temporary_corpus
from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.models.loss import score_tokens
from moe_jax.sharding import replicated
from moe_jax.train.config import RunConfig
from moe_jax.train.run_folder import RunFolder
from moe_jax.train.run_folder.corpus import locate, verified_corpus


class Evaluation(NamedTuple):
    loss_sums: np.ndarray
    """Cross-entropy in nats, summed over each sequence's targets."""
    target_counts: np.ndarray
    captured: float | None
    """The share of dense attention's mass that the indexers select, where they choose."""

    @property
    def loss(self) -> float:
        return float(self.loss_sums.sum() / max(self.target_counts.sum(), 1))

    def metrics(self) -> dict[str, float]:
        metrics = {"eval_loss": self.loss} if self.target_counts.any() else {}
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


@contextlib.contextmanager
def data_to_score(
    config: RunConfig, tokenizer: Tokenizer, run: RunFolder | None, has_path: bool, held_out: bool
) -> Iterator[tuple[Corpus, list[str]]]:
    """With notes on what was left out. `has_path`: the command named data of its own."""
    data = config.data
    with contextlib.ExitStack() as stack:
        notes: list[str] = []
        if run and (not has_path or (held_out and _is_same_place(run, data))):
            corpus, held_out = stack.enter_context(verified_corpus(run)), True
            _require_never_trained(run, corpus, data)
        else:
            require(data.path, "there is no data to score; give data.path=FILE_OR_FOLDER")
            corpus, record = stack.enter_context(
                temporary_corpus(data, tokenizer, config.model.vocab_size, to_score=not held_out)
            )
            notes += [f"Passed over, {line}" for line in record.passed_over]
            if run and held_out:  # The run's own data may lie in another place by now.
                own = stack.enter_context(verified_corpus(run))
                if _is_same_data(run, own, data, corpus):
                    _require_never_trained(run, corpus := own, data)

        if corpus.format > 1 and (cuts := corpus.cuts(config.train.seq_len)).lost:
            cuts.require_few()
            notes.append(f"Cut: {cuts}.")
        if held_out:
            require(data.held_out, "data.held_out is 0, so nothing is held out; pass data.path=")
            corpus = corpus.split(data)[1] or corpus
        yield corpus, notes


def _is_same_place(run: RunFolder, data: DataConfig) -> bool:
    if not (data.path and (recorded := run.config().data.path)):
        return data.path is None
    given, own = (Path(path).expanduser().resolve() for path in (data.path, recorded))
    require(
        given == own
        or given == run.corpus.resolve()
        or not (own in given.parents or given in own.parents),
        f"{run.path} trained on {recorded}, so a split of {data.path} would not be held out; "
        "leave out data.path to score the run's own split, or --held-out to score all",
    )
    return given == own


def _is_same_data(run: RunFolder, own: Corpus, data: DataConfig, other: Corpus) -> bool:
    if own.format == 1 and locate(run)[1].source == format1.source_digest(data, run.tokenizer()):
        return True
    return xxhash.xxh3_128_digest(own.tokens) == xxhash.xxh3_128_digest(other.tokens)


def _require_never_trained(run: RunFolder, corpus: Corpus, data: DataConfig) -> None:
    own = run.config().data
    trained, scored = corpus.spans(own)[0], corpus.spans(data)[1]
    require(
        not any(a < stop and start < b for a, b in trained for start, stop in scored),
        f"{run.path} trained with data.held_out={own.held_out} and data.max_held_out_tokens="
        f"{own.max_held_out_tokens}; other values would score its training tokens as held out. "
        "Leave them out, and use --rows to score less",
    )
