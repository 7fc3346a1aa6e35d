"""A training run, from its first step or its latest checkpoint to its last."""

import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.train.checkpoints import Checkpoints
from moe_jax.train.config import RunConfig
from moe_jax.train.evaluation import evaluate
from moe_jax.train.hosts import global_batch
from moe_jax.train.models import abstract_model, first_model, trained_model
from moe_jax.train.opening import open_run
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
    plan, folder = config.train, RunFolder(out)
    with open_run(config, tokenizer, folder) as (corpus, checkpoints, log):
        training, held_out = corpus.split(config.data)
        done = checkpoints.latest_step or 0
        state = _start(config, folder, checkpoints)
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
                changing = nnx.state(state.model, nnx.LoRAParam) if plan.lora else state.model
                checkpoints.save(step, model=changing, optimizer=state.optimizer)
            on_step(metrics)
    return state.model


def _start(config: RunConfig, folder: RunFolder, checkpoints: Checkpoints) -> TrainState:
    if checkpoints.latest_step:
        like = abstract_state(abstract_model(config), config.train).optimizer
        return TrainState(trained_model(folder, config), checkpoints.restore("optimizer", like))
    state = initial_state(first_model(config), config.train)
    if config.train.lora:  # Stored once, so that each checkpoint needs only the adapters.
        frozen = nnx.state(state.model, nnx.Not(nnx.LoRAParam))
        Checkpoints(folder.base, config.model, keep=1).save(0, model=frozen)
    return state


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


def _require_finite(metrics: Metrics) -> None:
    require(
        math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]),
        "step {step} has loss {loss} and grad_norm {grad_norm}, and was not saved; "
        "try a lower train.learning_rate".format(**metrics),
    )
