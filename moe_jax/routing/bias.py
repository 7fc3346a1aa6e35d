"""Rules that move the expert bias, once per optimizer step and without a gradient."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.errors import require_shape
from moe_jax.routing.quantile import bias_from_histogram, bias_from_quantiles
from moe_jax.routing.stats import RouterStats


def update_expert_bias(
    bias: Float[Array, "*layers experts"], counts: Int[Array, "*layers experts"], rate: float
) -> Float[Array, "*layers experts"]:
    """`bias + rate * sign(mean(counts) - counts)` (Wang et al. 2024, arXiv:2408.15664)."""
    bias, counts = jnp.asarray(bias, jnp.float32), jnp.asarray(counts)
    require_shape("counts", counts, bias.shape)
    # In whole numbers, because float32 cannot tell large counts from their mean.
    mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
    direction = jnp.where(counts > mean, -1, (counts < mean) | (remainder > 0))
    return bias + rate * direction.astype(jnp.float32)


def next_expert_bias(
    bias: Float[Array, "*layers experts"], stats: RouterStats
) -> Float[Array, "*layers experts"]:
    """Applies the config's `bias_update` to the stats of a whole optimizer step."""
    config = stats.config
    if config.bias_update == "sign":
        return update_expert_bias(bias, stats.counts, config.bias_rate)
    if stats.quantiles is None:
        return bias
    bias = jnp.asarray(bias, jnp.float32)
    rule = bias_from_histogram if config.bias_update == "quantile" else bias_from_quantiles
    new = rule(bias, stats.quantiles, config)
    observed = stats.quantiles.any((-2, -1))
    return jnp.where(observed[..., None], new - new.mean(-1, keepdims=True), bias)
