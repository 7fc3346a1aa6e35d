"""The KL loss in chunks of queries: one sweep for the normalisers, one for the terms.

The loss is a scalar, so the second sweep also yields the whole gradient, which the backward
pass only scales.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax._compat import standard_promotion
from moe_jax.kernels.chunks import MASKED, over_chunks
from moe_jax.kernels.indexer.inputs import IndexInputs, Teacher, sum_heads
from moe_jax.kernels.support import Keys, Support, Tiling, over_support, plan_tiling
from moe_jax.kernels.tags import tag


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def loss(index: IndexInputs, teacher: Teacher, support: Support, scale: float) -> Array:
    return _loss_and_gradient(index, teacher, support, scale)[0]


@standard_promotion()
def _loss_and_gradient(
    index: IndexInputs, teacher: Teacher, support: Support, scale: float
) -> tuple[Array, IndexInputs]:
    num_entries = index.keys.shape[1]
    tiling = plan_tiling(teacher.queries.shape, support, num_entries)
    entries, index_keys = tiling.pad(teacher.entries), tiling.pad(index.keys)

    def chunk_loss(carry: Any, _: Array, chunk: Any) -> tuple[Any, Any]:
        index_q, weights, q, local_log_mass, support = chunk
        logits = partial(_logits, q, entries, scale)

        def scores(keys: Keys) -> Array:
            return sum_heads(keys.dot(index_q, keys.read(index_keys)), weights)

        log_mass = _log_sum_exp(logits, support, tiling, q.shape[:3])
        normalizer = jnp.logaddexp(log_mass, local_log_mass)
        # Every term is then at most 1, so no pass over the logits needs to find the largest.
        normalizer += (log_mass - normalizer).max(-1, keepdims=True)

        def log_of_heads(logits: Array) -> Array:
            terms = jnp.exp(logits - normalizer[..., None])
            return jnp.log(jnp.maximum(terms.sum(2), jnp.finfo(jnp.float32).tiny))

        log_p_total = log_of_heads(log_mass[..., None])
        log_q_total = _log_sum_exp(scores, support, tiling, q.shape[:2])[..., None]

        def add_terms(keys: Keys, state: Any) -> Any:
            total, dkeys, dq, dweights = state
            seen = jnp.where(keys.mask[:, :, None], logits(keys), MASKED)
            log_p, log_q = log_of_heads(seen) - log_p_total, scores(keys) - log_q_total
            total += jnp.sum(jnp.exp(log_p) * (log_p - log_q), where=keys.mask)

            dscores = jnp.where(keys.mask, jnp.exp(log_q) - jnp.exp(log_p), 0)
            rows = keys.read(index_keys)
            ddots, dweight = jax.vjp(sum_heads, keys.dot(index_q, rows), weights)[1](dscores)
            dkeys = keys.scatter(dkeys, ddots, index_q)
            return total, dkeys, dq + keys.mix(ddots, rows), dweights + dweight

        state = *carry, jnp.zeros_like(index_q, jnp.float32), jnp.zeros_like(weights)
        total, dkeys, dq, dweights = over_support(support, tiling, add_terms, state)
        return (total, dkeys), (dq.astype(index_q.dtype), dweights)

    (total, dkeys), (dqueries, dweights) = over_chunks(
        chunk_loss,
        (jnp.zeros((), jnp.float32), jnp.zeros_like(index_keys, jnp.float32)),
        (index.queries, index.weights, teacher.queries, teacher.local_log_mass, support),
        tiling.chunk,
    )
    dkeys = dkeys[:, :num_entries].astype(index.keys.dtype)
    return total, tag(IndexInputs(dqueries, dweights, dkeys), "indexer_loss")


@loss.defjvp
@standard_promotion()
def _loss_jvp(scale: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    total, gradient = _loss_and_gradient(primals[0], primals[1], primals[2], scale)
    pairs = zip(gradient, tangents[0], strict=True)
    changes = [jnp.sum(g.astype(jnp.float32) * tangent) for g, tangent in pairs]
    return total, sum(changes[1:], changes[0])


def entry_log_mass(
    teacher: Teacher, support: Support, scale: float
) -> Float[Array, "batch seq heads"]:
    """Each head's log-sum-exp over the support."""
    tiling = plan_tiling(teacher.queries.shape, support, teacher.entries.shape[1])
    entries = tiling.pad(teacher.entries)

    def chunk_mass(_: None, __: Array, chunk: Any) -> tuple[None, Array]:
        q, support = chunk
        return None, _log_sum_exp(partial(_logits, q, entries, scale), support, tiling, q.shape[:3])

    return over_chunks(chunk_mass, None, (teacher.queries, support), tiling.chunk)[1]


def _logits(q: Array, entries: Array, scale: float, keys: Keys) -> Array:
    return keys.dot(q, keys.read(entries)) * scale


def _log_sum_exp(values: Any, support: Support, tiling: Tiling, shape: tuple[int, ...]) -> Array:
    def add(keys: Keys, total: Array) -> Array:
        # Each reduction masks with its own value, or XLA would store one masked copy for both.
        x, mask = values(keys), jnp.expand_dims(keys.mask, range(2, len(shape)))
        top = jnp.maximum(total, x.max(-1, where=mask, initial=-jnp.inf))
        mass = jnp.exp(jnp.where(mask, x, 2 * MASKED) - top[..., None]).sum(-1)
        return top + jnp.log(jnp.exp(total - top) + mass)

    return over_support(support, tiling, add, jnp.full(shape, MASKED, jnp.float32))
