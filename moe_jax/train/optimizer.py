"""What is trained, and how: AdamW or Muon with clipping."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array

from moe_jax.kernels.fusion import materialized
from moe_jax.train.config import TrainConfig
from moe_jax.train.hyperparameters import Hyperparameters

MATRICES = ("kernel", "gate", "up", "down", "output_down", "left", "right", "head")
"""Rank cannot tell them from gains, which are stacked over layers."""
NOT_HIDDEN = {"head", "router", "shared_gate", "collapse", "attention_connection", "ffn_connection"}
"""Matrices whose outputs are logits. Muon leaves them to AdamW."""


def trainable(config: TrainConfig) -> nnx.filterlib.Filter:
    if config.lora is not None:
        return nnx.LoRAParam
    if config.freeze_router:
        return nnx.All(nnx.Param, nnx.Not(nnx.PathContains("router")))
    return nnx.Param


def make_optimizer(
    config: TrainConfig, hyper: Hyperparameters | None = None, grad_norm: Array | None = None
) -> optax.GradientTransformation:
    """A `grad_norm` that the caller has saves a pass over the gradients."""
    hyper = hyper or Hyperparameters.of(config)

    def rate(done: Any) -> Array:
        return materialized(hyper.learning_rate(done))

    def clip(grads: Any, _: Any) -> Any:
        norm = optax.tree.norm(grads) if grad_norm is None else grad_norm
        # Optax's own clipping divides, and XLA stores those quotients.
        factor = materialized(jnp.where(norm < hyper.clip_norm, 1, hyper.clip_norm / norm))
        return jax.tree.map(lambda x: x * factor.astype(x.dtype), grads)

    optimizer: optax.GradientTransformation = optax.adamw(
        rate,
        b1=hyper.beta1,
        b2=hyper.beta2,
        weight_decay=hyper.weight_decay,
        mask=partial(_by_name, lambda names: names[-1] in MATRICES),
    )
    if config.optimizer == "muon":
        muon = optax.contrib.muon(
            rate,
            weight_decay=hyper.weight_decay,
            # Each layer's and each expert's matrix is orthogonalised alone.
            muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1),
            consistent_rms=0.2,  # Steps as large as AdamW's, so that one rate serves both.
        )

        def label(names: list[str]) -> str:
            return "muon" if names[-1] in MATRICES and NOT_HIDDEN.isdisjoint(names) else "adamw"

        optimizer = optax.partition({"muon": muon, "adamw": optimizer}, partial(_by_name, label))
    return optax.chain(optax.stateless(clip), optimizer)


def at_step(state: optax.OptState, done: Array) -> optax.OptState:
    """Sets the schedule by the run's steps: Optax's own count misses those that were skipped."""

    def is_schedule(part: Any) -> bool:
        return isinstance(part, optax.ScaleByScheduleState)

    now = optax.ScaleByScheduleState(done)
    return jax.tree.map(lambda part: now if is_schedule(part) else part, state, is_leaf=is_schedule)


def _by_name(function: Any, params: Any) -> Any:
    def at(path: Any, _: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        return function(name.split("."))

    return jax.tree.map_with_path(at, params)
