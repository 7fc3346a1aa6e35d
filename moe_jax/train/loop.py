"""A training run, from its first step or its latest checkpoint to its last."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.train.checkpoints import Checkpoints
from moe_jax.train.config import RunConfig
from moe_jax.train.corpus import load_corpus
from moe_jax.train.evaluation import evaluate
from moe_jax.train.models import abstract_model, first_model, require_memory
from moe_jax.train.run_folder import RunFolder
from moe_jax.train.step import TrainState, initial_state, make_step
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
    """Trains into the folder `out`, resuming if it holds a checkpoint of the same run."""
    plan, folder = config.train, RunFolder(out)
    require_memory(config, 16)  # Weights, gradients and two moments, in float32.
    corpus = load_corpus(config.data, tokenizer, config.model.vocab_size)
    training, held_out = corpus.split(config.data)
    with folder.locked():
        if not folder.record.exists():
            folder.write_record(config, tokenizer, corpus.fingerprint())
        folder.config()  # A folder of another format is refused before Orbax tidies it.
        checkpoints = Checkpoints(folder.checkpoints, config.model, keep=plan.keep_checkpoints)
        done = checkpoints.latest_step or 0
        if done:
            folder.require_same_run(config, corpus.fingerprint())
            require(done <= plan.steps, f"{out} is at step {done}, past train.steps={plan.steps}")
        folder.write_record(config, tokenizer, corpus.fingerprint())

        state = _restore(checkpoints, config) if done else initial_state(first_model(config), plan)
        on_start(state.model, done)
        run_step = make_step(plan)
        with folder.open_metrics(done) as log:
            for step in range(done + 1, plan.steps + 1):
                batch = training.shuffled_batch(step - 1, plan.batch_size, plan.seq_len, plan.seed)
                state, measured = run_step(state, batch, np.int32(step - 1))
                metrics: Metrics = {"step": step}
                metrics |= {name: x.tolist() for name, x in jax.device_get(measured).items()}
                _require_finite(metrics)
                if held_out and _is_due(step, plan.eval_every, plan.steps):
                    rows = plan.batch_size // plan.accumulation
                    batches = held_out.batches_in_order(rows, plan.seq_len)
                    metrics |= evaluate(state.model, batches).metrics()
                # The line goes first, so that a checkpoint never lacks its log.
                log.write(json.dumps(metrics) + "\n")
                if _is_due(step, plan.checkpoint_every, plan.steps):
                    os.fsync(log.fileno())
                    checkpoints.save(step, **state._asdict())
                on_step(metrics)
    return state.model


def _restore(checkpoints: Checkpoints, config: RunConfig) -> TrainState:
    like = jax.eval_shape(lambda model: initial_state(model, config.train), abstract_model(config))
    return TrainState(*(checkpoints.restore(*item) for item in like._asdict().items()))


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


def _require_finite(metrics: Metrics) -> None:
    require(
        math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]),
        "step {step} has loss {loss} and grad_norm {grad_norm}, and was not saved; "
        "try a lower train.learning_rate".format(**metrics),
    )
