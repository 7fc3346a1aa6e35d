"""What an expert is: `activation(x @ gate, x @ up) @ down`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Callable[[Array, Array], Array]


class ExpertMatrices(NamedTuple):
    gate: Float[Array, "*experts d_model d_expert"]
    up: Float[Array, "*experts d_model d_expert"]
    down: Float[Array, "*experts d_expert d_model"]


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """`silu(gate) * up`. With a `limit`, both inputs are clamped as in DeepSeek-V4."""

    limit: float | None = None

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return jax.nn.silu(gate) * up


def weighted_hidden(
    activation: Activation,
    gate: Float[Array, "rows d_expert"],
    up: Float[Array, "rows d_expert"],
    weights: Float[Array, " rows"],
) -> Float[Array, "rows d_expert"]:
    """The down-projection's input, in float32.

    Weighing here, not after the projection, lets the weights' gradient be computed
    without keeping or recomputing any expert's output.
    """
    return activation(gate.astype(jnp.float32), up.astype(jnp.float32)) * weights[:, None]
