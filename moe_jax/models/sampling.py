"""From logits to a token."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers, require_numbers

COLDEST, HOTTEST = 1e-30, 1e30
"""Beyond these, a temperature or its reciprocal leaves float32, and no draw would differ."""


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    vocab_size: int | None = None
    """Only ids below this are drawn."""

    def __post_init__(self) -> None:
        require_numbers(self, "temperature", zero=True)
        require_numbers(self, "top_p")
        require(self.top_p <= 1, f"top_p must be at most 1, got {self.top_p}")
        for name in ("top_k", "vocab_size"):
            if getattr(self, name) is not None:
                require_integers(self, name)

    def __call__(self, logits: Float[Array, " vocab"], key: Array) -> Int[Array, ""]:
        logits = logits[: self.vocab_size]
        if self.temperature < COLDEST:
            return logits.argmax()
        tokens = jnp.arange(len(logits))
        if self.top_k is not None or self.top_p < 1:
            logits, tokens = lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        logits = (logits - logits.max()) / min(self.temperature, HOTTEST)
        if self.top_p < 1:
            probabilities = jax.nn.softmax(logits)
            mass_before = jnp.cumsum(probabilities) - probabilities
            logits = jnp.where(mass_before < self.top_p, logits, -jnp.inf)
        return tokens[jax.random.categorical(key, logits)]
