"""Expert-choice routing: experts choose their tokens (Zhou et al. 2022, arXiv:2202.09368)."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.errors import require
from moe_jax.routing.candidates import Candidates, Selector, top_k
from moe_jax.routing.capacity import among_smallest, ordered_bits


def _choose(candidates: Candidates) -> Array | tuple[Array, Array]:
    """Column e is e where that expert took the token, and otherwise -1."""
    if not candidates.train:  # An expert's choice sees later tokens, which decoding has not.
        return top_k(candidates)
    config, documents = candidates.config, candidates.documents
    axes, keys = documents.extent.axes, candidates.keys
    room = _share(config, lax.psum(documents.real.sum(), axes))
    experts = jnp.where(documents.real[..., None], jnp.arange(config.total_experts), -1)
    earliest = jnp.broadcast_to(documents.number[..., None], keys.shape).astype(jnp.uint32)
    rooms = jnp.full(config.total_experts, room, jnp.int32)
    taken = among_smallest([ordered_bits(-keys), earliest], experts, rooms, axes)
    return jnp.where(taken, experts, -1), candidates.scores


def _share(config: Any, tokens: Any) -> Any:
    """Each expert's tokens, rounded up."""
    return -(-config.top_k * tokens // config.total_experts)


def _max_load(candidates: Candidates) -> int | None:
    tokens = math.prod(candidates.documents.extent.shape)
    return _share(candidates.config, tokens) if candidates.train else None


EXPERT_CHOICE = Selector(
    _choose,
    reads="scores",
    pools_tokens=True,
    top_k_in_eval=True,
    width=lambda config: config.total_experts,
    max_load=_max_load,
    check=lambda config: require(
        not config.count_first_choice_only,
        "under select='expert_choice' a token has no first choice: unset count_first_choice_only",
    ),
)
