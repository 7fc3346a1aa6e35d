"""Balanced assignment by Sinkhorn iteration (Clark et al. 2022, arXiv:2202.01169)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from moe_jax.manual_axes import max_over, vary_as_total

TOLERANCE = 1e-4
MAX_ITERATIONS = 1000


def sinkhorn_offsets(
    logits: Float[Array, "batch seq experts"], real: Bool[Array, "batch seq"], axes: tuple[str, ...]
) -> Float[Array, " experts"]:
    """Offsets under which every expert gets the same softmax mass from the global batch."""
    tokens = lax.psum(real.sum(), axes)
    log_fair_mass = jnp.log(tokens / logits.shape[-1]).astype(logits.dtype)

    def log_mass(offsets: Array) -> Array:
        log_shares = jnp.where(real[..., None], jax.nn.log_softmax(logits + offsets), -jnp.inf)
        top = max_over(log_shares.max((0, 1)), axes)
        return top + jnp.log(lax.psum(jnp.exp(log_shares - top).sum((0, 1)), axes))

    def iterate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        offsets, _, iteration = state
        step = log_fair_mass - log_mass(offsets)
        change = jnp.abs(jnp.exp(offsets + step) - jnp.exp(offsets)).mean()
        # Where the scalings are huge, rounding alone keeps the change above the tolerance.
        settled = (change <= TOLERANCE) | (jnp.abs(step) <= 1e-6 * (1 + jnp.abs(offsets))).all()
        return offsets + step, settled, iteration + 1

    start = jnp.zeros(logits.shape[-1], logits.dtype), tokens == 0, jnp.int32(0)
    start = vary_as_total(start, (logits, real), axes)
    return lax.while_loop(lambda s: ~s[1] & (s[2] < MAX_ITERATIONS), iterate, start)[0]
