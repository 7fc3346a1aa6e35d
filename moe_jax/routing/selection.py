"""Which experts a token takes. A selection is a function from `Candidates` to expert ids."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.documents import Documents
from moe_jax.errors import InputError
from moe_jax.routing.noise import Stream, gumbel, token_uniform
from moe_jax.routing.sinkhorn import sinkhorn_offsets
from moe_jax.routing.sparsemixer import sparsemixer
from moe_jax.routing.top_k import largest, limit_to_groups

if TYPE_CHECKING:
    from moe_jax.routing.config import RouterConfig

Experts = Int[Array, "batch seq k"]


class Candidates(NamedTuple):
    """All that a selection may read.

    It returns distinct experts per token, best first, which are then weighted by their
    scores; or a pair of those experts and weights of its own. On a mesh it sees one
    device's tokens, and `documents.extent.axes` names the axes that hold the others.
    """

    config: "RouterConfig"
    logits: Float[Array, "batch seq experts"]
    scores: Float[Array, "batch seq experts"]
    documents: Documents
    bias: Float[Array, " experts"] | None
    token_ids: Int[Array, "batch seq"] | None
    hash_table: Int[Array, "vocab k"] | None
    key: Array | None
    train: bool

    @property
    def real(self) -> Bool[Array, "batch seq"]:
        return self.documents.real

    @property
    def keys(self) -> Float[Array, "batch seq experts"]:
        """What a top-k ranks: biased, and minus infinity outside the token's groups."""
        return self.keys_for(None)

    def keys_for(self, top_k: int | None) -> Float[Array, "batch seq experts"]:
        """`keys`, in which any that cannot reach the top k may be minus infinity too."""
        if self.bias is None:
            keys = self.logits if self.config.select_by == "logit" else self.scores
        elif self.config.bias_update == "micro_batch_quantile":
            keys = self.logits + self.bias
        else:
            keys = self.scores + self.bias
        keys, groups = lax.stop_gradient(keys), self.config.groups
        return keys if groups is None else limit_to_groups(keys, groups, top_k)

    def uniform(self, width: int) -> Float[Array, "batch seq width"]:
        """Noise that depends on neither batching, padding nor the mesh."""
        return token_uniform(self.key, self.documents, Stream.SELECTION, width)


def default_hash_table(vocab_size: int, config: "RouterConfig") -> Int[Array, "vocab k"]:
    return _consecutive(jnp.arange(vocab_size), config)


def _consecutive(first: Array, config: "RouterConfig") -> Array:
    return (first[..., None] + jnp.arange(config.top_k)) % config.total_experts


def _top_k(candidates: Candidates) -> Experts:
    top_k = candidates.config.top_k
    return largest(candidates.keys_for(top_k), top_k)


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
    if not candidates.train:
        return _top_k(candidates)
    logits = lax.stop_gradient(candidates.logits)
    offsets = sinkhorn_offsets(logits, candidates.real, candidates.documents.extent.axes)
    return largest(logits + offsets, candidates.config.top_k)


def _noisy_logits(candidates: Candidates) -> Array:
    if not candidates.train:
        return candidates.logits
    return candidates.logits + gumbel(candidates.uniform(candidates.config.total_experts))


def _gumbel(candidates: Candidates) -> Experts:
    return largest(_noisy_logits(candidates), candidates.config.top_k)


def _gumbel_after_first(candidates: Candidates) -> Experts:
    config = candidates.config
    first = jax.nn.one_hot(candidates.logits.argmax(-1), config.total_experts, dtype=bool)
    return largest(jnp.where(first, jnp.inf, _noisy_logits(candidates)), config.top_k)


def _sparsemixer(candidates: Candidates) -> tuple[Array, Array]:
    width = 2 * (candidates.config.total_experts + 1)
    return sparsemixer(candidates.logits, candidates.uniform(width) if candidates.train else None)


SELECTIONS: dict[str, Callable[[Candidates], Any]] = {
    "top_k": _top_k,
    "hash": _hash,
    "fixed": _fixed,
    "sinkhorn": _sinkhorn,
    "gumbel": _gumbel,
    "gumbel_after_first": _gumbel_after_first,
    "sparsemixer": _sparsemixer,
}
