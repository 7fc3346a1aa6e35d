"""Rotary position embeddings, with YaRN (Peng et al. 2023, arXiv:2309.00071)."""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require, require_integers, require_numbers


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN: stretches a `Rope` trained on `original_length` tokens to `factor` times as many."""

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    magnitude: float = 1.0
    """Multiplies the rotated channels."""
    truncate: bool = True
    """Whether the ramp between fast and slow channels starts and ends at whole pairs."""

    def __post_init__(self) -> None:
        require_numbers(self, "factor", "beta_fast", "beta_slow", "magnitude")
        require_integers(self, "original_length")


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's way to stretch a `Rope` to a longer context.

    It slows by `factor` the channels that turn fewer than `low` times in the original length,
    leaves alone those that turn more than `high` times, and blends between.
    """

    factor: float
    original_length: int
    low: float = 1.0
    high: float = 4.0

    def __post_init__(self) -> None:
        require_numbers(self, "factor", "low", "high")
        require_integers(self, "original_length")


@dataclasses.dataclass(frozen=True)
class LongRope:
    """LongRoPE (arXiv:2402.13753): slows each pair of a `Rope`'s channels by its own factor."""

    factors: tuple[float, ...]
    original_length: int
    magnitude: float = 1.0
    """Multiplies the rotated channels."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(self.factors))  # Lists cannot be hashed.
        require(all(0 < x < math.inf for x in self.factors), "factors must be positive numbers")
        require_numbers(self, "magnitude")
        require_integers(self, "original_length")


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE with base `theta`. It rotates [batch, seq, ..., d] by [batch, seq] positions."""

    theta: float = 10_000.0
    yarn: Yarn | None = None
    llama3: Llama3Scaling | None = None
    linear: float = 1.0
    """Slows every channel by this factor."""
    share: float = 1.0
    """Only this share of the pairs, the fastest, turns (p-RoPE; arXiv:2410.06205)."""
    long: LongRope | None = None

    def __post_init__(self) -> None:
        require_numbers(self, "theta", "linear", "share")

    def frequencies(self, width: int) -> np.ndarray:
        pairs = np.arange(width // 2)
        frequencies = float(self.theta) ** (-2 * pairs / width) / self.linear
        frequencies[int(self.share * width // 2) :] = 0
        if self.long is not None:
            count = len(self.long.factors)
            require(count == len(pairs), f"LongRoPE has {count} factors for {len(pairs)} pairs")
            frequencies /= self.long.factors
        if (llama3 := self.llama3) is not None:
            turns = llama3.original_length * frequencies / (2 * math.pi)
            kept = np.clip((turns - llama3.low) / (llama3.high - llama3.low or 1e-9), 0, 1)
            frequencies *= kept + (1 - kept) / llama3.factor
        if (yarn := self.yarn) is None:
            return frequencies.astype(np.float32)

        def pair_turning(turns: float) -> float:
            wavelengths = yarn.original_length / (2 * math.pi * turns)
            return width * math.log(wavelengths) / (2 * math.log(self.theta))

        low, high = pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        slowed = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return (frequencies * (1 - slowed + slowed / yarn.factor)).astype(np.float32)

    @standard_promotion()
    def rotate_halves(
        self, x: Float[Array, "batch seq *heads d"], positions: Int[Array, "batch seq"], width: int
    ) -> Float[Array, "batch seq *heads d"]:
        """The first `width` channels turn, i paired with i + width/2, as in Llama."""
        cos, sin = self._cos_sin(positions, width, x.ndim)
        a, b, rest = jnp.split(x, [width // 2, width], axis=-1)
        turned = [a * cos - b * sin, b * cos + a * sin, rest]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)

    @standard_promotion()
    @partial(jax.jit, static_argnames=("self", "width"))  # V4 turns four arrays in each layer.
    def rotate_tail(
        self, x: Float[Array, "batch seq *heads d"], positions: Int[Array, "batch seq"], width: int
    ) -> Float[Array, "batch seq *heads d"]:
        """The last `width` channels turn, in adjacent pairs, as in DeepSeek's models."""
        cos, sin = self._cos_sin(positions, width, x.ndim)
        head, tail = jnp.split(x, [x.shape[-1] - width], axis=-1)
        a, b = jnp.unstack(tail.reshape(*x.shape[:-1], width // 2, 2), axis=-1)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(tail.shape)
        return jnp.concatenate([head, turned.astype(x.dtype)], axis=-1)

    def _cos_sin(self, positions: Array, width: int, ndim: int) -> tuple[Array, Array]:
        positions = jnp.expand_dims(positions, tuple(range(2, ndim))).astype(jnp.float32)
        angles = positions * self.frequencies(width)
        magnitude = math.prod(x.magnitude for x in (self.yarn, self.long) if x)
        return jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude
