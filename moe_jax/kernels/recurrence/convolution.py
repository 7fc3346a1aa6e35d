"""The short causal convolution that comes before a recurrence, with a filter for each channel."""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.autodiff import bilinear
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.recurrence.decay import scaled


def short_convolution(
    x: Float[Array, "*batch halo_and_seq channels"],
    taps: Float[Array, "width channels"],
    position: Int[Array, "*batch seq"],
) -> Float[Array, "*batch seq channels"]:
    """In float32. The last tap is a token's own, and none reaches before its document's start.

    `position` counts from that start. `x` may begin with a halo of earlier tokens.
    """
    missing = len(taps) - 1 + position.shape[-1] - x.shape[-2]
    return _convolve(_padded(x, missing, 0), taps.astype(jnp.float32), position)


def _padded(x: Array, before: int, after: int) -> Array:
    """Along the tokens of [..., seq, channels]. A negative amount cuts."""
    edges = [(0, 0, 0)] * (x.ndim - 2) + [(before, after, 0), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def _seen_by_taps(x: Array, position: Array) -> list[Array]:
    length = position.shape[-1]
    halo = x.shape[-2] - length
    return [
        jnp.where(position[..., None] >= halo - tap, x[..., tap : tap + length, :], 0)
        for tap in range(halo + 1)
    ]


def _weighted_sum(terms: list[Array], taps: Array) -> Array:
    products = [scaled(x.astype(jnp.float32), tap) for x, tap in zip(terms, taps, strict=True)]
    return reduce(jnp.add, reversed(products))


def _inputs_gradient(dy: Array, taps: Array, position: Array) -> Array:
    # Slices of one padded array. JAX would pad each tap's term, which a CPU cannot vectorise.
    halo = len(taps) - 1
    dy, position = (_padded(x, halo, halo) for x in (dy, position[..., None]))
    dy = lax.optimization_barrier(dy) if device_class() == "cpu" else dy
    readers = [np.s_[..., back : dy.shape[-2] - halo + back, :] for back in range(halo + 1)]
    terms = [jnp.where(position[own] >= back, dy[own], 0) for back, own in enumerate(readers)]
    return _weighted_sum(terms[::-1], taps)


def _taps_gradient(dy: Array, x: Array, position: Array) -> Array:
    products = (dy * seen.astype(jnp.float32) for seen in _seen_by_taps(x, position))
    return jnp.stack([product.reshape(-1, x.shape[-1]).sum(0) for product in products])


@partial(bilinear, left_gradient=_inputs_gradient, right_gradient=_taps_gradient)
def _convolve(x: Array, taps: Array, position: Array) -> Array:
    return _weighted_sum(_seen_by_taps(x, position), taps)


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
