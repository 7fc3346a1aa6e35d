"""The short causal convolution that comes before a recurrence, with a filter for each channel."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.recurrence.decay import scaled


@partial(jax.checkpoint, prevent_cse=False)  # Or the backward pass keeps `x` once for each tap.
def short_convolution(
    x: Float[Array, "*batch halo_and_seq channels"],
    taps: Float[Array, "width channels"],
    position: Int[Array, "*batch seq"],
) -> Float[Array, "*batch seq channels"]:
    """In float32. The last tap is a token's own, and none reaches before its document's start.

    `position` counts from that start. `x` may begin with a halo of earlier tokens.
    """
    width, length = len(taps), position.shape[-1]
    missing = max(width - 1 + length - x.shape[-2], 0)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(missing, 0), (0, 0)])

    def term(back: int) -> Array:
        earlier = x[..., x.shape[-2] - back - length : x.shape[-2] - back, :]
        seen = jnp.where(position[..., None] >= back, earlier, 0)
        return scaled(seen.astype(jnp.float32), taps[width - 1 - back].astype(jnp.float32))

    return sum(map(term, range(1, width)), term(0))


def continue_convolution(
    x: Float[Array, "batch seq channels"],
    taps: Float[Array, "width channels"],
    history: Float[Array, "batch width-1 channels"],
    real: Bool[Array, "batch seq"],
) -> tuple[Float[Array, "batch seq channels"], Float[Array, "batch width-1 channels"]]:
    """For decoding, which skips padding. `history` is the last real inputs, zeros at first."""
    halo, rows = history.shape[1], jnp.arange(len(x))[:, None]
    real_first = jnp.argsort(~real, axis=1, stable=True)
    joined = jnp.concatenate([history, x[rows, real_first].astype(history.dtype)], axis=1)
    y = short_convolution(joined, taps, jnp.full(real.shape, halo))
    y = jnp.where(real[..., None], y[rows, jnp.cumsum(real, axis=1) - real], 0)
    return y, joined[rows, real.sum(1, keepdims=True) + jnp.arange(halo)]
