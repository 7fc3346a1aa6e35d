"""The meaning of the operations, with every score in memory."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.indexer.inputs import IndexInputs, Teacher, all_scores
from moe_jax.kernels.matmuls import einsum
from moe_jax.kernels.support import Support, dense_mask


def select(index: IndexInputs, visible: Span, top_k: int) -> Array:
    mask = visible.mask(0, index.keys.shape[1])
    best = jnp.argsort(jnp.where(mask, -all_scores(index), jnp.inf), stable=True)[..., :top_k]
    return jnp.where(jnp.take_along_axis(mask, best, axis=-1), best, -1)


def loss(index: IndexInputs, teacher: Teacher, support: Support, scale: float) -> Array:
    mask = dense_mask(support, index.keys.shape[1])
    logits = einsum("bqhd,bkd->bqhk", teacher.queries, teacher.entries) * scale
    logits = jnp.where(mask[:, :, None], logits, MASKED)
    normalizer = jnp.logaddexp(jax.nn.logsumexp(logits, axis=-1), teacher.local_log_mass)
    log_p = jax.nn.log_softmax(jax.nn.logsumexp(logits - normalizer[..., None], axis=2))
    log_q = jax.nn.log_softmax(jnp.where(mask, all_scores(index), MASKED))
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), where=mask)
