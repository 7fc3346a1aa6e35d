"""How much of a write is left at each later token of its chunk.

Each factor is the exponential of a sum over just the tokens in between. So none is above 1, and
a strong decay or a reset costs the other tokens no precision, as a difference of sums would.

In the shapes, `i` and `j` are a chunk's tokens, `k` and `v` the channels of keys and values, and
`g`, the last axis of `heads`, the value heads that share a key head.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

exactly = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_dots = partial(jnp.einsum, "...ik,...jk->...ij")


def scaled(x: Array, factor: Array) -> Array:
    """`x * factor`, where `factor` broadcasts.

    On a CPU, jax 0.10 sums a product 50 times slower if the sum keeps an axis of length 1, which
    the factor's gradient would.
    """
    factor = jnp.expand_dims(factor, range(x.ndim - factor.ndim))
    units = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    return (x.squeeze(units) * factor.squeeze(units)).reshape(x.shape)


def halvings(size: int) -> Float[np.ndarray, "levels size size"]:
    """Each pair j < i is in one mask: the l-th if it spans the middle of a run of 2^(l+1)."""
    i, j = np.indices((size, size))
    levels = np.arange(size.bit_length() - 1)[:, None, None]
    return (((i ^ j) >> levels == 1) & (j < i)).astype(np.float32)


class HeadDecay(NamedTuple):
    """One decay for a head. It commutes with the matmuls, so a group of heads shares those."""

    since_start: Float[Array, "*heads i 1"]
    between: Float[Array, "*heads i j"]

    @classmethod
    def of(cls, log_decay: Float[Array, "*heads i 1"]) -> "HeadDecay":
        up_to = np.tri(log_decay.shape[-2], dtype=np.float32)
        flat = log_decay.reshape(-1, len(up_to))  # Without axes of length 1, as in `scaled`.
        terms = up_to * lax.broadcast_in_dim(flat, (len(flat), *up_to.shape), (0, 2))
        between = jnp.exp(exactly(terms, np.tril(up_to, -1))) * up_to
        since_start = jnp.exp(terms.sum(-1)).reshape(log_decay.shape)
        return cls(since_start, between.reshape(*log_decay.shape[:-1], -1))

    def scores(self, queries: Array, keys: Array) -> Float[Array, "*heads i j"]:
        return scaled(self.between, _dots(queries, keys))

    def read(self, queries: Array, state: Array) -> Float[Array, "*heads i v"]:
        undecayed = jnp.einsum("...ik,...gkv->...giv", queries.squeeze(-3), state)
        return scaled(undecayed, self.since_start)

    def write(self, keys: Array, values: Array, state: Array) -> Array:
        left = scaled(values, self.between[..., -1, :, None])
        kept = scaled(state, self.since_start[..., -1:, :])
        return kept + jnp.einsum("...jk,...gjv->...gkv", keys.squeeze(-3), left)


class ChannelDecay(NamedTuple):
    """One decay for each channel of the keys, which must go into the matmuls' operands.

    A pair's decay is split at a token between the two: the middle of their level of `halvings`.
    """

    since_start: Float[Array, "*heads i k"]
    until_end: Float[Array, "*heads j k"]
    from_middle: list[Float[Array, "*heads i k"]]
    """By level. As an axis it would need sums along it, which are slow on a CPU."""

    @classmethod
    def of(cls, log_decay: Float[Array, "*heads i k"]) -> "ChannelDecay":
        size = log_decay.shape[-2]
        i, t = np.indices((size, size))
        halves = (2**level for level in range(len(halvings(size))))
        middles = (i - i % (2 * half) + half for half in halves)

        def decay_over(terms: np.ndarray) -> Array:
            # With the heads as the matmul's batch, the decays are not transposed.
            by_head = jnp.broadcast_to(terms.astype(np.float32), (*log_decay.shape[:-1], size))
            return jnp.exp(exactly(by_head, log_decay))

        from_middle = [decay_over((t <= i) ^ (t < middle)) for middle in middles]
        return cls(decay_over(t <= i), decay_over(t > i), from_middle)

    def scores(self, queries: Array, keys: Array) -> Float[Array, "*heads i j"]:
        size = keys.shape[-2]
        scores = _dots(queries, keys) * np.eye(size, dtype=np.float32)
        for pairs, decay in zip(halvings(size), self.from_middle, strict=True):
            scores += pairs * _dots(queries * decay, keys * decay)
        return scores

    def read(self, queries: Array, state: Array) -> Float[Array, "*heads i v"]:
        return (queries * self.since_start) @ state

    def write(self, keys: Array, values: Array, state: Array) -> Array:
        kept = scaled(state, self.since_start[..., -1, :, None])
        return kept + jnp.einsum("...jk,...jv->...kv", keys * self.until_end, values)
