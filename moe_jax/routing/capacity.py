"""Each expert's queue of assignments, and who is dropped from it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.documents import Documents
from moe_jax.routing.noise import Stream, token_uniform
from moe_jax.routing.ranking import among_smallest, ordered_bits


def queue_positions(
    experts: Int[Array, "batch seq k"], order: Float[Array, "batch seq k"]
) -> Int[Array, "batch seq k"]:
    """Each assignment's place at its expert: by rising `order`, and then by token."""
    index = jnp.arange(experts.size, dtype=jnp.int32)
    queue, _, source = lax.sort((experts.ravel(), order.ravel(), index), num_keys=3)
    queue_start = lax.cummax(jnp.where(queue != jnp.roll(queue, 1), index, 0))
    return jnp.zeros_like(index).at[source].set(index - queue_start).reshape(experts.shape)


def choice_order(experts: Int[Array, "batch seq k"]) -> Float[Array, "batch seq k"]:
    return lax.broadcasted_iota(jnp.float32, experts.shape, experts.ndim - 1)


def survivors(
    experts: Int[Array, "batch seq k"],
    weights: Float[Array, "batch seq k"],
    slots: Int[Array, " experts"],
    priority: str,
    *,
    documents: Documents,
    key: Array | None,
    train: bool,
) -> Bool[Array, "batch seq k"]:
    """Those within the first `slots` of their expert's queue, over the global batch."""
    k, order = experts.shape[-1], []
    if priority == "weight":
        order = [-lax.stop_gradient(weights)]
    elif priority == "choice":
        order = [choice_order(experts)]
    elif priority == "random" and train:
        order = [token_uniform(key, documents, Stream.CAPACITY, k)]
    arrival = (documents.number[..., None] * k + jnp.arange(k)).astype(jnp.uint32)
    keys = [*map(ordered_bits, order), arrival]
    return among_smallest(keys, experts, slots, documents.extent.axes)
