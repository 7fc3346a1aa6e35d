"""The meaning of the operation, with the whole score matrix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.matmuls import einsum


def attend(
    queries: Array, keys: Array, values: Array, span: Span, sink: Array | None, scale: float
) -> Array:
    keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
    mask = span.mask(0, keys.shape[1])[:, None]
    logits = jnp.where(mask, einsum("bqhd,bkhd->bhqk", queries, keys) * scale, MASKED)
    probabilities = jax.nn.softmax(logits) * mask
    if sink is not None:
        probabilities *= jax.nn.sigmoid(
            jax.nn.logsumexp(logits, -1, keepdims=True) - sink[:, None, None]
        )
    probabilities = probabilities.astype(values.dtype)
    return einsum("bhqk,bkhd->bqhd", probabilities, values).astype(queries.dtype)
