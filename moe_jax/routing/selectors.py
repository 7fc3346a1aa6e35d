"""The built-in ways of choosing experts, and their table."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import InputError, require
from moe_jax.manual_axes import max_over, vary_as_total
from moe_jax.routing.candidates import Candidates, Selector, largest, top_k
from moe_jax.routing.expert_choice import EXPERT_CHOICE

Experts = Int[Array, "batch seq k"]
SINKHORN_TOLERANCE, SINKHORN_ITERATIONS = 1e-4, 1000
SPARSEMIXER_EPSILON = 0.01


@standard_promotion()
def default_hash_table(vocab_size: int, config: Any) -> Int[Array, "vocab k"]:
    """Gives token `id` the experts `(id + j) % experts`."""
    return _consecutive(jnp.arange(vocab_size), config)


def _consecutive(first: Array, config: Any) -> Array:
    return (first[..., None] + jnp.arange(config.top_k)) % config.total_experts


def _hash(candidates: Candidates) -> Experts:
    if candidates.token_ids is None:
        raise InputError("select='hash' routes by token id: pass token_ids=")
    if candidates.hash_table is None:
        return _consecutive(candidates.token_ids, candidates.config)
    table = candidates.hash_table.at[candidates.token_ids]
    return table.get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _fixed(candidates: Candidates) -> Experts:
    return _consecutive(candidates.documents.number * candidates.config.top_k, candidates.config)


def _sinkhorn(candidates: Candidates) -> Experts:
    """Adds offsets under which every expert gets the same softmax mass from the global batch.

    Clark et al. 2022, arXiv:2202.01169.
    """
    if not candidates.train:
        return top_k(candidates)
    logits, real = lax.stop_gradient(candidates.logits), candidates.real
    axes = candidates.documents.extent.axes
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
        is_rounding = (jnp.abs(step) <= 1e-6 * (1 + jnp.abs(offsets))).all()
        return offsets + step, (change <= SINKHORN_TOLERANCE) | is_rounding, iteration + 1

    start = jnp.zeros(logits.shape[-1], logits.dtype), tokens == 0, jnp.int32(0)
    start = vary_as_total(start, (logits, real), axes)
    offsets = lax.while_loop(lambda s: ~s[1] & (s[2] < SINKHORN_ITERATIONS), iterate, start)[0]
    return largest(logits + offsets, candidates.config.top_k)


def _add_gumbel(logits: Array, uniform: Array) -> Array:
    return logits - jnp.log(-jnp.log(uniform))


def _gumbel(candidates: Candidates, after_first: bool = False) -> Experts:
    logits, config = candidates.logits, candidates.config
    keys = _add_gumbel(logits, candidates.uniform(logits.shape[-1])) if candidates.train else logits
    if after_first:
        first = jax.nn.one_hot(logits.argmax(-1), config.total_experts, dtype=bool)
        keys = jnp.where(first, jnp.inf, keys)
    return largest(keys, config.top_k)


def _sparsemixer(
    candidates: Candidates, replay: Experts | None = None
) -> tuple[Experts, Float[Array, "batch seq k"]]:
    """SparseMixer-v2, the top-2 router of Phi-3.5-MoE (Liu et al. 2024, arXiv:2409.12136)."""
    logits, uniform = candidates.logits, None
    if candidates.train and replay is None:
        uniform = candidates.uniform(2 * (logits.shape[-1] + 1))
    expert_ids = jnp.arange(logits.shape[-1])
    free = jnp.ones(logits.shape, bool)
    experts, weights = [], []
    for choice in range(2):
        remaining = jnp.where(free, lax.stop_gradient(logits), -jnp.inf)
        top, best = remaining.max(-1, keepdims=True), remaining.argmax(-1)
        close = free & (top - logits <= 2 * SPARSEMIXER_EPSILON * jnp.maximum(jnp.abs(logits), top))

        expert, shrink = best, jnp.zeros_like(best, logits.dtype)
        if replay is not None:
            expert = replay[..., choice]
        elif uniform is not None:
            noise = jnp.split(uniform, 2, axis=-1)[choice]
            expert = jnp.where(close, _add_gumbel(remaining, noise[..., 1:]), -jnp.inf).argmax(-1)
            shrink = jnp.where((expert == best) | (noise[..., 0] < 0.25), 0, 1 - 0.3333)

        taken = expert_ids == expert[..., None]
        weight = (jax.nn.softmax(logits, where=close | taken) * taken).sum(-1)
        experts.append(expert)
        weights.append(weight - lax.stop_gradient(shrink * weight))  # The gradient is unshrunk.
        free &= ~taken
    return jnp.stack(experts, -1), jnp.stack(weights, -1)


def _check_sparsemixer(config: Any) -> None:
    require(
        config.top_k == 2 and config.score == "softmax",
        "select='sparsemixer' is defined for top_k=2 and score='softmax', "
        f"got {config.top_k} and {config.score!r}",
    )


SELECTORS = {
    "top_k": Selector(top_k),
    "hash": Selector(_hash, reads="token_ids"),
    "fixed": Selector(_fixed, reads="position"),
    "sinkhorn": Selector(_sinkhorn, reads="scores", pools_tokens=True, top_k_in_eval=True),
    "gumbel": Selector(_gumbel, reads="scores", draws_noise=True, top_k_in_eval=True),
    "gumbel_after_first": Selector(
        partial(_gumbel, after_first=True), reads="scores", draws_noise=True, top_k_in_eval=True
    ),
    "sparsemixer": Selector(
        _sparsemixer,
        reads="scores",
        draws_noise=True,
        weigh_replay=lambda candidates, replay: _sparsemixer(candidates, replay)[1],
        check=_check_sparsemixer,
    ),
    "expert_choice": EXPERT_CHOICE,
}
