"""AdamW with clipping, on a warm-up, hold and decay schedule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from moe_jax.train.config import TrainConfig

DECAYED = ("kernel", "gate", "up", "down", "output_down", "head")
"""The matrices. Rank cannot tell them from gains, which are stacked over layers."""


def learning_rate(config: TrainConfig, done: Any) -> Array:
    """The rate of the step that follows `done` steps."""
    rising = (done + 1) / max(config.warmup * config.steps, 1)
    falling = (config.steps - done) / max(config.decay * config.steps, 1)
    return config.learning_rate * jnp.minimum(jnp.minimum(rising, falling), 1)


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    def is_decayed(path: Any, _: Any) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        return name.rpartition(".")[2] in DECAYED

    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        optax.adamw(
            lambda done: learning_rate(config, done),
            b1=config.beta1,
            b2=config.beta2,
            weight_decay=config.weight_decay,
            mask=lambda params: jax.tree.map_with_path(is_decayed, params),
        ),
    )
