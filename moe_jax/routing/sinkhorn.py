"""Balanced assignment by Sinkhorn iteration (Clark et al. 2022, arXiv:2202.01169)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

TOLERANCE = 1e-4
MAX_ITERATIONS = 1000


def sinkhorn_offsets(
    logits: Float[Array, "batch seq experts"], real: Bool[Array, "batch seq"]
) -> Float[Array, " experts"]:
    """Offsets under which every expert gets the same softmax mass from the real tokens."""
    num_experts = logits.shape[-1]
    log_fair_mass = jnp.log(real.sum() / num_experts).astype(logits.dtype)

    def iterate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        offsets, _, iteration = state
        log_shares = jax.nn.log_softmax(logits + offsets)
        step = log_fair_mass - jax.nn.logsumexp(log_shares, axis=(0, 1), where=real[..., None])
        change = jnp.abs(jnp.exp(offsets + step) - jnp.exp(offsets)).mean()
        # Where the scalings are huge, rounding alone keeps the change above the tolerance.
        settled = (change <= TOLERANCE) | (jnp.abs(step) <= 1e-6 * (1 + jnp.abs(offsets))).all()
        return offsets + step, settled, iteration + 1

    start = jnp.zeros(num_experts, logits.dtype), ~real.any(), jnp.int32(0)
    return lax.while_loop(lambda s: ~s[1] & (s[2] < MAX_ITERATIONS), iterate, start)[0]
