"""The last rows of a sequence, carried from one chunk of decoding to the next."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def extend_history(
    history: Float[Array, "batch kept width"],
    rows: Float[Array, "batch seq width"],
    real_rows: Int[Array, " batch"],
) -> tuple[Float[Array, "batch kept_and_seq width"], Float[Array, "batch kept width"]]:
    """History and chunk joined, and the next history. The chunk's real rows come first."""
    joined = jnp.concatenate([history, rows], axis=1)
    latest = real_rows[:, None] + jnp.arange(history.shape[1])
    return joined, joined[jnp.arange(len(rows))[:, None], latest]
