"""A training run, from its first step or its latest checkpoint to its last."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np

from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.train.checkpoints import Checkpoints, latest_step
from moe_jax.train.config import RunConfig
from moe_jax.train.corpus import Corpus, load_corpus
from moe_jax.train.evaluation import evaluate
from moe_jax.train.hosts import global_batch, is_leader, together, warn_of_idle_devices
from moe_jax.train.models import abstract_model, first_model, require_runnable
from moe_jax.train.run_folder import RunFolder
from moe_jax.train.step import TrainState, abstract_state, initial_state, make_step
from moe_jax.train.tokenizer import Tokenizer

Metrics = dict[str, Any]


def train(
    config: RunConfig,
    tokenizer: Tokenizer,
    out: Path,
    *,
    on_start: Callable[[Decoder, int], None] = lambda model, steps_done: None,
    on_step: Callable[[Metrics], None] = lambda metrics: None,
) -> Decoder:
    """Trains into the folder `out`, resuming if it holds a checkpoint of the same run.

    Every process calls it, under `on_mesh(config)`.
    """
    plan = config.train
    with _open_run(config, tokenizer, RunFolder(out)) as (corpus, checkpoints, log):
        training, held_out = corpus.split(config.data)
        done = checkpoints.latest_step or 0
        state = _restore(checkpoints, config) if done else initial_state(first_model(config), plan)
        on_start(state.model, done)
        run_step, shape = make_step(plan), (plan.batch_size, plan.seq_len)
        for step in range(done + 1, plan.steps + 1):
            batch = global_batch(
                partial(training.shuffled_batch, step - 1, *shape, plan.seed), shape
            )
            state, measured = run_step(state, batch, np.int32(step - 1))
            metrics: Metrics = {"step": step}
            metrics |= {name: x.tolist() for name, x in jax.device_get(measured).items()}
            _require_finite(metrics)
            if held_out and _is_due(step, plan.eval_every, plan.steps):
                rows = plan.batch_size // plan.accumulation
                metrics |= evaluate(
                    state.model, held_out.batches_in_order(rows, plan.seq_len)
                ).metrics()
            saves = _is_due(step, plan.checkpoint_every, plan.steps)
            if log is not None:  # The line goes first, so that a checkpoint never lacks its log.
                log.write(json.dumps(metrics) + "\n")
                if saves:
                    os.fsync(log.fileno())
            if saves:
                checkpoints.save(step, **state._asdict())
            on_step(metrics)
    return state.model


@contextlib.contextmanager
def _open_run(
    config: RunConfig, tokenizer: Tokenizer, folder: RunFolder
) -> Iterator[tuple[Corpus, Checkpoints, TextIO | None]]:
    """The leader alone tokenizes, locks the folder and has a log. The others map its tokens."""
    plan, log = config.train, None
    with contextlib.ExitStack() as stack:
        with together():
            require_runnable(config, 16)  # Weights, gradients and two moments, in float32.
            if is_leader():
                corpus = load_corpus(config.data, tokenizer, config.model.vocab_size)
                corpus.split(config.data)  # Refuses too little data before the folder is made.
                stack.enter_context(folder.locked())
                _claim(folder, config, tokenizer, corpus.fingerprint())
                warn_of_idle_devices(config)
                if jax.process_count() > 1:
                    stack.callback(shutil.rmtree, folder.shared_corpus, ignore_errors=True)
                    corpus.save(folder.shared_corpus)
        if jax.process_count() > 1:
            with together():
                folder.require_shared(config)
                corpus = Corpus.mapped(folder.shared_corpus)
        checkpoints = Checkpoints(folder.checkpoints, config.model, keep=plan.keep_checkpoints)
        if is_leader():
            log = stack.enter_context(folder.open_metrics(checkpoints.latest_step or 0))
        yield corpus, checkpoints, log


def _claim(folder: RunFolder, config: RunConfig, tokenizer: Tokenizer, fingerprint: str) -> None:
    if folder.record.exists():
        folder.config()  # A folder of another format is refused before Orbax tidies it.
    if done := latest_step(folder.checkpoints):
        folder.require_same_run(config, fingerprint)
        steps = config.train.steps
        require(done <= steps, f"{folder.path} is at step {done}, past train.steps={steps}")
    folder.write_record(config, tokenizer, fingerprint)


def _restore(checkpoints: Checkpoints, config: RunConfig) -> TrainState:
    like = abstract_state(abstract_model(config), config.train)
    return TrainState(*(checkpoints.restore(*item) for item in like._asdict().items()))


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


def _require_finite(metrics: Metrics) -> None:
    require(
        math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]),
        "step {step} has loss {loss} and grad_norm {grad_norm}, and was not saved; "
        "try a lower train.learning_rate".format(**metrics),
    )
