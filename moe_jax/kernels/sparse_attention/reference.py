"""The meaning of the operation, as a dense mask over all keys."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.chunks import MASKED
from moe_jax.kernels.matmuls import einsum
from moe_jax.kernels.sparse_attention.operands import Operands
from moe_jax.kernels.support import dense_mask


def attend(operands: Operands, scale: float) -> tuple[Array, Array]:
    operands = operands.with_window()
    queries, keys, _, sink, entries, support = operands
    mask = operands.window_span.mask(0, rows := keys.shape[1])
    if entries is not None and support is not None:
        keys = jnp.concatenate([keys, entries], axis=1)
        mask = jnp.concatenate([mask, dense_mask(support, entries.shape[1])], axis=-1)

    logits = jnp.where(mask[:, :, None], einsum("bqhd,bkd->bqhk", queries, keys) * scale, MASKED)
    sinks = jnp.broadcast_to(sink[:, None], (*logits.shape[:3], 1))
    logits = jnp.concatenate([sinks, logits], axis=-1)
    probabilities = jax.nn.softmax(logits)[..., 1:].astype(keys.dtype)
    output = einsum("bqhk,bkd->bqhd", probabilities, keys).astype(queries.dtype)
    return output, jax.nn.logsumexp(logits[..., : 1 + rows], axis=-1)
