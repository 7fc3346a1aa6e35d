"""The small modules of which recurrent layers are made."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from moe_jax.kernels.recurrence import continue_convolution, short_convolution
from moe_jax.kernels.recurrence.decay import scaled
from moe_jax.layers.layer import Init, drawing
from moe_jax.layers.linear import inverse_rms
from moe_jax.sharding import Context, ShardedModule, Split
from moe_jax.sharding.params import Splits, new_weight


class ShortConvolution(ShardedModule):
    """A causal convolution of each channel over a few tokens of its document, then SiLU."""

    def __init__(self, width: int, channels: int, split: Split, init: Init, *, bias: bool) -> None:
        self.taps = drawn(_taps, (width, channels), (None, split), init)
        self.bias = init.zeros((channels,), (split,), exact=True) if bias else None

    def __call__(
        self, x: Float[Array, "batch own channels"], ctx: Context, history: Array | None
    ) -> tuple[Float[Array, "batch own channels"], Any]:
        """In decoding, `history` has the last inputs, and comes back renewed."""
        taps, shards, documents = self.taps[...], ctx.layout.shards, ctx.documents
        if history is None:
            pieces = shards.with_halo(x, len(taps) - 1)
            y = short_convolution(pieces, taps, shards.split(documents.position)).reshape(x.shape)
        else:
            y, history = continue_convolution(x, taps, history, documents.real)
        return jax.nn.silu(y if self.bias is None else y + self.bias[...]).astype(x.dtype), history


class Decay(ShardedModule):
    """A state decays by `exp(-rate * step)`: Mamba's A, and its time step dt.

    Both start as Mamba-2's do, so that heads remember from one to a thousand tokens.
    """

    def __init__(self, heads: Split, steps_per_head: int, init: Init) -> None:
        init, steps = init.in_float32, heads.units * steps_per_head
        self.log_rate = drawn(_log_rates, (heads.units,), (heads,), init)
        self.step_bias = drawn(_step_biases, (steps,), (heads,), init)

    @property
    def rate(self) -> Float[Array, " heads"]:
        return jnp.exp(self.log_rate[...].astype(jnp.float32))

    def step(self, logits: Float[Array, "batch seq steps"]) -> Float[Array, "batch seq steps"]:
        return jax.nn.softplus(logits + self.step_bias[...])


class GatedNorm(nnx.Module):
    """An RMS norm of each head, with one gain for all, times a gate."""

    def __init__(self, width: int, init: Init) -> None:
        self.gain, self.eps = nnx.Param(jnp.ones(width, init.param_dtype)), init.norm_eps

    def __call__(self, x: Float[Array, "batch seq heads d"], gate: Array) -> Array:
        return scaled(scaled(x, inverse_rms(x, self.eps)), self.gain[...]) * gate.reshape(x.shape)


def unit_queries_and_keys(queries: Array, keys: Array) -> tuple[Array, Array]:
    """The delta rule is stable only for keys of length at most 1. Queries are scaled as usual."""

    def with_length(x: Array, length: float) -> Array:
        wide = x.astype(jnp.float32)
        scale = length * lax.rsqrt((wide * wide).sum(-1, keepdims=True) + 1e-6)
        return scaled(wide, scale).astype(x.dtype)

    return with_length(queries, queries.shape[-1] ** -0.5), with_length(keys, 1.0)


def drawn(draw: Any, shape: tuple[int, ...], splits: Splits, init: Init) -> nnx.Param:
    """A small weight from `draw(shape, dtype, key)`, which is never narrowed."""
    draw = drawing(draw, shape, jnp.dtype(init.param_dtype))
    return new_weight(Partial(draw, init.rngs.params()), splits, init.axes, exact=True)


def ones(shape: tuple[int, ...], dtype: Any, key: Array) -> Array:
    return jnp.ones(shape, dtype)


def _taps(shape: tuple[int, ...], dtype: Any, key: Array) -> Array:
    return (jax.random.uniform(key, shape, minval=-1) * shape[0] ** -0.5).astype(dtype)


def _log_rates(shape: tuple[int, ...], dtype: Any, key: Array) -> Array:
    return jnp.log(jax.random.uniform(key, shape, dtype, 1, 16))


def _step_biases(shape: tuple[int, ...], dtype: Any, key: Array) -> Array:
    steps = jnp.exp(jax.random.uniform(key, shape, dtype, math.log(1e-3), math.log(0.1)))
    return jnp.log(jnp.expm1(steps))  # The inverse of softplus.
