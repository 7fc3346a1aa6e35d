"""Loss-free balancing: rules that move the expert bias once per optimizer step.

The quantile rules set each bias to the value at which its expert gets a fair share. A token takes
an expert once that expert's key passes the token's cutoff, its (k+1)-th largest key. The k/E
quantile over tokens of the bias needed for that is the next bias.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require_shape
from moe_jax.manual_axes import max_over
from moe_jax.routing.candidates import Candidates
from moe_jax.routing.capacity import among_smallest, ordered_bits
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.losses import RouterStats

Bias = Float[Array, "*layers experts"]


@standard_promotion()
def update_expert_bias(bias: Bias, counts: Int[Array, "*layers experts"], rate: float) -> Bias:
    """Raises the bias of underused experts by `rate`, and lowers that of the overused.

    `bias + rate * sign(mean(counts) - counts)`, all [..., experts] (arXiv:2408.15664).
    """
    bias, counts = jnp.asarray(bias, jnp.float32), jnp.asarray(counts)
    require_shape("counts", counts, bias.shape)
    # In whole numbers, because float32 cannot tell large counts from their mean.
    mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
    direction = jnp.where(counts > mean, -1, (counts < mean) | (remainder > 0))
    return bias + rate * direction.astype(jnp.float32)


@standard_promotion()
def next_expert_bias(bias: Bias, stats: RouterStats) -> Bias:
    """The bias [..., experts] after an optimizer step, by the config's `bias_update` rule."""
    config, observed = stats.config, stats.quantiles
    if config.bias_update == "sign":
        return update_expert_bias(bias, stats.counts, config.bias_rate)
    if observed is None:
        return bias
    bias = jnp.asarray(bias, jnp.float32)
    if config.bias_update == "quantile":  # Over the whole step, interpolated within its bin.
        lowest, width = _bins(bias, config)
        fair_share = observed.sum(-1, keepdims=True) * (config.top_k / config.total_experts)
        before = jnp.cumsum(observed, -1) - observed
        # Bins wholly below the quantile count 1, and the bin that holds it counts in part.
        part = jnp.clip((fair_share - before) / jnp.maximum(observed, 1e-9), 0, 1)
        new = lowest + width * part.sum(-1)
    else:  # The mean of the micro-batches' exact quantiles, as a moving average.
        mean = observed[..., 0] / jnp.maximum(observed[..., 1], 1)
        new = (config.bias_ema * bias + (1 - config.bias_ema) * mean).astype(jnp.float32)
    return jnp.where(observed.any((-2, -1))[..., None], new - new.mean(-1, keepdims=True), bias)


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


def no_quantiles(config: RouterConfig) -> Array | None:
    """What `observe_quantiles` gives for no tokens."""
    if config.bias_update == "quantile":
        return jnp.zeros((config.total_experts, config.bias_bins), jnp.int32)
    if config.bias_update == "micro_batch_quantile":
        return jnp.zeros((config.total_experts, 2), jnp.float32)
    return None


def _bins(bias: Array, config: RouterConfig) -> tuple[Array, Array]:
    """Start and width: with scores in [0, 1], a needed bias is within 1 of the present ones."""
    lowest, highest = bias.min(-1, keepdims=True) - 1, bias.max(-1, keepdims=True) + 1
    return lowest, (highest - lowest) / config.bias_bins
