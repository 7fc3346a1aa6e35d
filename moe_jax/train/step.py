"""One optimizer step, compiled whole."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array

from moe_jax.models.decoder import Decoder
from moe_jax.models.loss import count_totals, lm_loss
from moe_jax.routing.noise import row_keys
from moe_jax.sharding import Layout, place, weight_shardings
from moe_jax.sharding.weights import weight_specs
from moe_jax.train.config import TrainConfig
from moe_jax.train.corpus import Batch
from moe_jax.train.metrics import step_metrics
from moe_jax.train.optimizer import learning_rate, make_optimizer, trainable


class TrainState(NamedTuple):
    model: Decoder
    optimizer: optax.OptState


def initial_state(model: Decoder, config: TrainConfig) -> TrainState:
    shardings = weight_shardings(abstract_state(model, config), model.axes)
    model = jax.device_put(model, shardings.model)
    init = jax.jit(make_optimizer(config).init, out_shardings=shardings.optimizer)
    return TrainState(model, init(nnx.state(model, trainable(config))))


def abstract_state(model: Decoder, config: TrainConfig) -> TrainState:
    return TrainState(
        model, jax.eval_shape(make_optimizer(config).init, nnx.state(model, trainable(config)))
    )


def make_step(config: TrainConfig) -> jax.stages.Wrapped:
    """`step(state, batch, steps_done)` gives the next state and metrics. It uses up `state`."""
    optimizer = make_optimizer(config)

    @partial(jax.jit, donate_argnums=0)
    def step(state: TrainState, batch: Batch, done: Array) -> tuple[TrainState, dict[str, Array]]:
        graph, params, *buffers = nnx.split(state.model, trainable(config), ...)
        # A key per row, so that the noise does not depend on the micro-batches.
        noise = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), 1), done)
        rows = (*batch, row_keys(noise, len(batch.tokens)))

        def count(tokens: Array, segment_ids: Array, mask: Any, keys: Array) -> Any:
            return count_totals(state.model, tokens, segment_ids, loss_mask=mask, key=keys)

        totals = _accumulate(count, rows, config.accumulation) if config.accumulation > 1 else None

        def loss_of(params: Any, tokens: Array, segment_ids: Array, mask: Any, keys: Array) -> Any:
            model = nnx.merge(graph, params, *buffers)
            return lm_loss(model, tokens, segment_ids, loss_mask=mask, key=keys, totals=totals)

        gradient = partial(jax.value_and_grad(loss_of, has_aux=True), params)
        (loss, stats), grads = _accumulate(gradient, rows, config.accumulation)

        updates, optimizer_state = optimizer.update(grads, state.optimizer, params)
        model = nnx.merge(graph, optax.apply_updates(params, updates), *buffers)
        if not (config.freeze_router or config.lora):
            model.update_bias(stats)
        metrics = {
            "loss": loss,
            "grad_norm": optax.tree.norm(grads),
            "learning_rate": learning_rate(config, done),
        }
        state = TrainState(model, optimizer_state)
        state = place(
            state, weight_specs(state, Layout.of(model.axes))
        )  # Or it may move, and recompile.
        return state, metrics | step_metrics(stats)

    return step


def _accumulate(function: Callable[..., Any], rows: tuple[Any, ...], parts: int) -> Any:
    """The sum of `function` over equal parts of the rows."""
    if parts == 1:
        return function(*rows)
    split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), rows)
    zeros = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(function, *jax.tree.map(lambda x: x[0], split))
    )

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*part)), None

    return lax.scan(add, zeros, split)[0]
