"""Rotary position embeddings, with YaRN (Peng et al. 2023, arXiv:2309.00071)."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.errors import require_integers, require_numbers


@dataclasses.dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    magnitude: float = 1.0
    """Multiplies the rotated channels."""

    def __post_init__(self) -> None:
        require_numbers(self, "factor", "beta_fast", "beta_slow", "magnitude")
        require_integers(self, "original_length")


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        require_numbers(self, "theta")

    def frequencies(self, width: int) -> np.ndarray:
        pairs = np.arange(width // 2)
        frequencies = float(self.theta) ** (-2 * pairs / width)
        if (yarn := self.yarn) is None:
            return frequencies.astype(np.float32)

        def pair_turning(turns: float) -> float:
            wavelengths = yarn.original_length / (2 * math.pi * turns)
            return width * math.log(wavelengths) / (2 * math.log(self.theta))

        low = max(math.floor(pair_turning(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_turning(yarn.beta_slow)), width - 1)
        slowed = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return (frequencies * (1 - slowed + slowed / yarn.factor)).astype(np.float32)

    def rotate_halves(
        self, x: Float[Array, "batch seq *heads d"], positions: Int[Array, "batch seq"]
    ) -> Float[Array, "batch seq *heads d"]:
        """Channel i is paired with channel i + d/2, as in Llama."""
        cos, sin = self._cos_sin(positions, x.shape[-1], x.ndim)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    def rotate_tail(
        self, x: Float[Array, "batch seq *heads d"], positions: Int[Array, "batch seq"], width: int
    ) -> Float[Array, "batch seq *heads d"]:
        """The last `width` channels turn, in adjacent pairs, as in DeepSeek-V4."""
        cos, sin = self._cos_sin(positions, width, x.ndim)
        head, tail = jnp.split(x, [x.shape[-1] - width], axis=-1)
        a, b = jnp.unstack(tail.reshape(*x.shape[:-1], width // 2, 2), axis=-1)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(tail.shape)
        return jnp.concatenate([head, turned.astype(x.dtype)], axis=-1)

    def _cos_sin(self, positions: Array, width: int, ndim: int) -> tuple[Array, Array]:
        positions = jnp.expand_dims(positions, tuple(range(2, ndim))).astype(jnp.float32)
        angles = positions * self.frequencies(width)
        magnitude = self.yarn.magnitude if self.yarn else 1.0
        return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude
