"""One optimizer step, compiled whole, and the metrics that it returns."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array

from moe_jax._compat import options_for_a_step
from moe_jax.data.packing.corpus import Batch
from moe_jax.layers.router import ExpertBias
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Decoder
from moe_jax.models.stats import ModelStats
from moe_jax.sharding import Layout, place, replicated, weight_shardings
from moe_jax.sharding.params import weight_specs
from moe_jax.train.config import TrainConfig
from moe_jax.train.gradients import loss_and_gradients
from moe_jax.train.hyperparameters import Hyperparameters
from moe_jax.train.optimizer import at_step, make_optimizer, trainable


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
    """`step(state, batch, steps_done)` gives the next state and metrics. It uses up `state`.

    If the loss or the gradient is not finite, the state comes back as it was. A fourth argument
    replaces the config's `Hyperparameters`, which are otherwise compiled in. A fifth is DPO's
    reference.
    """
    optimizer_with = partial(make_optimizer, config)

    @partial(jax.jit, donate_argnums=0, compiler_options=options_for_a_step(config.dtype))
    def step(
        state: TrainState,
        batch: Batch,
        done: Array,
        hyper: Hyperparameters | None = None,
        reference: Any = None,
    ) -> tuple[TrainState, dict[str, Array]]:
        hyper = hyper or Hyperparameters.of(config)
        (loss, stats), grads = loss_and_gradients(
            state.model, batch, done, config, hyper, reference
        )
        graph, params, *buffers = nnx.split(state.model, trainable(config), ExpertBias, ...)
        biases, frozen = buffers
        grad_norm = optax.tree.norm(grads)
        optimizer = optimizer_with(hyper, grad_norm)

        @jax.named_scope("optimizer")
        def update(params: Any, biases: Any, moments: Any) -> tuple[Any, Any, Any]:
            updates, moments = optimizer.update(grads, at_step(moments, done), params)
            params = _where_finite(optax.apply_updates(params, updates), params)
            if not (config.freeze_router or config.lora):
                with jax.named_scope("expert_bias"):
                    model = nnx.merge(graph, params, biases, frozen, copy=True)
                    model.update_bias(stats)
                    biases = _where_finite(nnx.state(model, ExpertBias), biases)
            return params, biases, moments

        is_finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        # A branch updates in place, where a select would hold the old and the new weights at once.
        params, biases, moments = lax.cond(
            is_finite, update, lambda *old: old, params, biases, state.optimizer
        )
        state = TrainState(nnx.merge(graph, params, biases, frozen), moments)
        # Left to the compiler, the state's layout may change, and the next step compile again.
        state = place(state, weight_specs(state, Layout.of(state.model.axes)))
        metrics = {
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": hyper.learning_rate(done),
            "skipped": ~is_finite,
        }
        return state, replicated(metrics | step_metrics(stats))

    return step


def _where_finite(new: Any, old: Any) -> Any:
    """At an absurd rate, an update overflows although its gradient is finite."""
    return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new), new, old), new, old)


def moe_layers(config: ModelConfig) -> list[str]:
    """The labels of per-layer metrics: a layer's number, or "MTP"."""
    layers = [str(i) for i, spec in enumerate(config.layer_specs()) if spec.router]
    return layers + ["MTP"] * bool(config.trains_mtp and config.router)


def step_metrics(stats: ModelStats) -> dict[str, Array]:
    """Scalars, and lists with one value for each of `moe_layers`."""
    metrics = {"cross_entropy": stats.cross_entropy}
    if stats.pairs is not None:
        metrics |= stats.pairs.means()
    if stats.mtp is not None:
        metrics["mtp_loss"] = stats.mtp.mean
    if stats.indexer is not None and stats.indexer.coefficient:
        metrics["indexer_loss"] = stats.indexer.kl.sum()
    if (router := stats.router) is not None:
        for name, loss in router.losses(router.totals).items():
            if getattr(router.config, f"{name}_loss"):
                metrics[f"{name}_loss"] = loss.mean()
        metrics |= {
            "counts": router.counts,
            "overload": router.overload,
            "idle_experts": router.idle_experts,
            "entropy": router.entropy,
            "dropped_share": router.dropped_share,
        }
    return metrics
