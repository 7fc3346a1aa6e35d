"""What an expert is: `activation(x @ gate, x @ up) @ down`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from moe_jax.errors import require

Activation = Callable[..., Array]


class ExpertMatrices(NamedTuple):
    gate: Float[Array, "*experts d_model d_expert"]
    up: Float[Array, "*experts d_model d_expert"]
    down: Float[Array, "*experts d_expert d_model"]


Times = Callable[[Array, Array], Array]
"""Multiplies each row by its own expert's matrix."""


class ExpertExtras(NamedTuple):
    """What each projection may add to `rows @ matrix`: `bias + rows @ left @ right`.

    With the low-rank factors (LoRA), the matrices are frozen and get no gradient.
    """

    bias: ExpertMatrices | None = None
    """Each [experts, outputs]."""
    left: ExpertMatrices | None = None
    """Each [experts, inputs, rank]."""
    right: ExpertMatrices | None = None
    """Each [experts, rank, outputs]."""

    @property
    def is_empty(self) -> bool:
        return self.bias is None and self.left is None

    def of_gate_and_up(self, times: Times, rows: Array) -> Float[Array, "rows 2*d_expert"]:
        ones = jnp.ones_like(rows[:, 0])
        return jnp.concatenate([self._term(times, i, rows, ones) for i in range(2)], axis=1)

    def of_down(self, times: Times, hidden: Array, weights: Array) -> Float[Array, "rows d_model"]:
        """`hidden` already carries the routing weights, and the bias needs them too."""
        return self._term(times, 2, hidden, weights.astype(hidden.dtype))

    def pull_back_gate_and_up(self, times: Times, rows: Array, cotangent: Array) -> Any:
        """The gradients of these extras and of `rows`."""
        if self.is_empty:
            return self, 0
        _, pull_back = jax.vjp(lambda extras, rows: extras.of_gate_and_up(times, rows), self, rows)
        return pull_back(cotangent.astype(jnp.float32))

    def pull_back_down(self, times: Times, hidden: Array, weights: Array, cotangent: Array) -> Any:
        """The gradients of these extras, of `hidden` and of `weights`."""
        if self.is_empty:
            return self, 0, 0
        _, pull_back = jax.vjp(lambda extras, *a: extras.of_down(times, *a), self, hidden, weights)
        return pull_back(cotangent.astype(jnp.float32))

    def _term(self, times: Times, projection: int, rows: Array, bias_weights: Array) -> Array:
        terms = []
        if self.bias is not None:
            terms.append(times(bias_weights[:, None], self.bias[projection][..., None, :]))
        if self.left is not None and self.right is not None:
            low_rank = times(rows, self.left[projection]).astype(rows.dtype)
            terms.append(times(low_rank, self.right[projection]))
        return sum(terms[1:], terms[0].astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + offset)`, which by default is `silu(gate) * up`.

    With a `limit`, both inputs are clamped first, as in DeepSeek-V4 and gpt-oss.
    """

    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.limit is not None:
            # Not `clip`, whose gradient looks for ties at several times the cost.
            gate, up = (jnp.where(x > self.limit, self.limit, x) for x in (gate, up))
            up = jnp.where(up < -self.limit, -self.limit, up)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + self.offset)


@dataclasses.dataclass(frozen=True)
class GatedUnit:
    """`activation(gate) * up`: GeGLU from `jax.nn.gelu`, and ReGLU from `jax.nn.relu`."""

    activation: Callable[[Array], Array]

    def __call__(self, gate: Array, up: Array) -> Array:
        return self.activation(gate) * up


@functools.cache
def gated(activation: Activation) -> Activation:
    """As a function of gate and up. One that runs on the gate alone would misread `up`."""
    require(callable(activation), f"activation must be a function, got {activation!r}")
    try:
        jax.eval_shape(activation, jax.ShapeDtypeStruct((4, 8), jnp.float32))
    except TypeError:
        return activation
    return GatedUnit(activation)


@functools.cache
def is_elementwise(activation: Activation) -> bool:
    """Whether half of an expert's width gives half of its hidden values, by a trial."""
    gate, up = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with no_mesh, jax.ensure_compile_time_eval():  # The caller may be inside a shard_map.
        whole, half = (activation(jnp.asarray(gate[:, :n]), jnp.asarray(up[:, :n])) for n in (8, 4))
    return np.allclose(np.asarray(whole)[:, :4], half, atol=1e-5, equal_nan=True)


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
