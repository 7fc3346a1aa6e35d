"""SparseMixer-v2, the top-2 router of Phi-3.5-MoE (Liu et al. 2024, arXiv:2409.12136)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.routing.noise import gumbel

EPSILON = 0.01


def sparsemixer(
    logits: Float[Array, "batch seq experts"],
    uniform: Float[Array, "batch seq 2*(experts+1)"] | None = None,
    replay: Int[Array, "batch seq 2"] | None = None,
) -> tuple[Int[Array, "batch seq 2"], Float[Array, "batch seq 2"]]:
    """Experts and weights: sampled from `uniform` noise, replayed, or else the best."""
    expert_ids = jnp.arange(logits.shape[-1])
    free = jnp.ones(logits.shape, bool)
    experts, weights = [], []
    for choice in range(2):
        remaining = jnp.where(free, lax.stop_gradient(logits), -jnp.inf)
        top, best = remaining.max(-1, keepdims=True), remaining.argmax(-1)
        close = free & (top - logits <= 2 * EPSILON * jnp.maximum(jnp.abs(logits), top))

        expert, shrink = best, jnp.zeros_like(best, logits.dtype)
        if replay is not None:
            expert = replay[..., choice]
        elif uniform is not None:
            noise = jnp.split(uniform, 2, axis=-1)[choice]
            expert = jnp.where(close, remaining + gumbel(noise[..., 1:]), -jnp.inf).argmax(-1)
            shrink = jnp.where((expert == best) | (noise[..., 0] < 0.25), 0, 1 - 0.3333)

        taken = expert_ids == expert[..., None]
        weight = (jax.nn.softmax(logits, where=close | taken) * taken).sum(-1)
        experts.append(expert)
        weights.append(weight - lax.stop_gradient(shrink * weight))  # The gradient is unshrunk.
        free &= ~taken
    return jnp.stack(experts, -1), jnp.stack(weights, -1)
