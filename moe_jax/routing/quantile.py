"""Quantile balancing: set each bias to the value at which its expert gets a fair share.

A token takes an expert once that expert's key passes the token's cutoff, its (k+1)-th
largest key. The k/E quantile over tokens of the bias needed for that is the next bias.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.manual_axes import max_over
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.ranking import among_smallest, ordered_bits
from moe_jax.routing.selection import Candidates


def observe_quantiles(candidates: Candidates) -> Array | None:
    """A summary that adds over micro-batches, or None under any other rule."""
    config, real, axes = candidates.config, candidates.real, candidates.documents.extent.axes
    if config.bias_update not in ("quantile", "micro_batch_quantile"):
        return None
    experts = config.total_experts
    cutoff = lax.top_k(candidates.keys, config.top_k + 1)[0][..., -1:]
    if config.bias_update == "quantile":
        bias = jnp.zeros(experts) if candidates.bias is None else candidates.bias
        lowest, width = _bins(bias, config)
        needed = cutoff - lax.stop_gradient(candidates.scores)
        bins = jnp.clip(jnp.floor((needed - lowest) / width), 0, config.bias_bins - 1)
        histogram = jnp.zeros((experts, config.bias_bins), jnp.int32)
        cells = histogram.at[jnp.arange(experts), bins.astype(jnp.int32)]
        return lax.psum(cells.add(real[..., None].astype(jnp.int32)), axes)

    needed, tokens = cutoff - lax.stop_gradient(candidates.logits), lax.psum(real.sum(), axes)
    room = jnp.full(experts, tokens * config.top_k // experts + 1, jnp.int32)
    columns = jnp.where(real[..., None], jnp.arange(experts), -1)
    lowest = among_smallest([ordered_bits(needed)], columns, room, axes)
    quantile = max_over(jnp.where(lowest, needed, -jnp.inf).max((0, 1)), axes)
    # The second column counts calls, for the mean.
    return jnp.where(tokens > 0, jnp.stack([quantile, jnp.ones_like(quantile)], -1), 0)


def bias_from_histogram(
    bias: Float[Array, "*layers experts"],
    histogram: Int[Array, "*layers experts bins"],
    config: RouterConfig,
) -> Float[Array, "*layers experts"]:
    """The quantile over the whole step, interpolated within its bin."""
    lowest, width = _bins(bias, config)
    fair_share = histogram.sum(-1, keepdims=True) * (config.top_k / config.total_experts)
    before = jnp.cumsum(histogram, -1) - histogram
    # Bins wholly below the quantile count 1, and the bin that holds it counts in part.
    part = jnp.clip((fair_share - before) / jnp.maximum(histogram, 1e-9), 0, 1)
    return lowest + width * part.sum(-1)


def bias_from_quantiles(
    bias: Float[Array, "*layers experts"],
    sums: Float[Array, "*layers experts 2"],
    config: RouterConfig,
) -> Float[Array, "*layers experts"]:
    """The mean of the micro-batches' exact quantiles, as a moving average."""
    mean = sums[..., 0] / jnp.maximum(sums[..., 1], 1)
    return (config.bias_ema * bias + (1 - config.bias_ema) * mean).astype(jnp.float32)


def _bins(bias: Array, config: RouterConfig) -> tuple[Array, Array]:
    """Start and width: with scores in [0, 1], a needed bias is within 1 of the present ones."""
    lowest, highest = bias.min(-1, keepdims=True) - 1, bias.max(-1, keepdims=True) + 1
    return lowest, (highest - lowest) / config.bias_bins


def no_quantiles(config: RouterConfig) -> Array | None:
    """What `observe_quantiles` gives for no tokens."""
    if config.bias_update == "quantile":
        return jnp.zeros((config.total_experts, config.bias_bins), jnp.int32)
    if config.bias_update == "micro_batch_quantile":
        return jnp.zeros((config.total_experts, 2), jnp.float32)
    return None
