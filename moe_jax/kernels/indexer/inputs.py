"""The indexer's operands."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels.devices import device_class
from moe_jax.kernels.matmuls import einsum

Target = Literal["selected", "joint", "dense"]


class IndexInputs(NamedTuple):
    """The score of entry j for query t is `sum_h weights[t,h] * relu(queries[t,h] . keys[j])`."""

    queries: Float[Array, "batch seq index_heads d_index"]
    weights: Float[Array, "batch seq index_heads"]
    keys: Float[Array, "batch entries d_index"]


class Teacher(NamedTuple):
    """The main attention, whose distribution over entries the indexer learns."""

    queries: Float[Array, "batch seq heads d"]
    local_log_mass: Float[Array, "batch seq heads"]
    """Log-sum-exp of the window and the sink, as `windowed_sparse_attention` returns it."""
    entries: Float[Array, "batch entries d"]


def sum_heads(
    dots: Float[Array, "batch seq heads keys"], weights: Float[Array, "batch seq heads"]
) -> Float[Array, "batch seq keys"]:
    if device_class() != "cpu":
        return jnp.sum(jax.nn.relu(dots) * weights[..., None], axis=2)
    # On CPU, a reduction over this middle axis takes longer than the matmul before it.
    terms = [
        jax.nn.relu(x) * weights[..., h, None] for h, x in enumerate(jnp.unstack(dots, axis=2))
    ]
    return sum(terms[1:], terms[0])


def all_scores(index: IndexInputs) -> Float[Array, "batch seq entries"]:
    return sum_heads(einsum("bqhd,bkd->bqhk", index.queries, index.keys), index.weights)
