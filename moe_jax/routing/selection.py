"""Which experts a token takes. A selection is a function from `Candidates` to expert ids."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import InputError
from moe_jax.routing.noise import Stream, gumbel, token_uniform
from moe_jax.routing.sinkhorn import sinkhorn_offsets
from moe_jax.routing.sparsemixer import sparsemixer

if TYPE_CHECKING:
    from moe_jax.routing.config import Groups, RouterConfig

Experts = Int[Array, "batch seq k"]


class Candidates(NamedTuple):
    """All that a selection may read.

    It returns distinct experts per token, best first, which are then weighted by their
    scores; or a pair of those experts and weights of its own.
    """

    config: "RouterConfig"
    logits: Float[Array, "batch seq experts"]
    scores: Float[Array, "batch seq experts"]
    real: Bool[Array, "batch seq"]
    bias: Float[Array, " experts"] | None
    token_ids: Int[Array, "batch seq"] | None
    hash_table: Int[Array, "vocab k"] | None
    key: Array | None
    train: bool

    @property
    def keys(self) -> Float[Array, "batch seq experts"]:
        """What a top-k ranks: biased, and minus infinity outside the token's groups."""
        if self.bias is None:
            keys = self.logits if self.config.select_by == "logit" else self.scores
        elif self.config.bias_update == "micro_batch_quantile":
            keys = self.logits + self.bias
        else:
            keys = self.scores + self.bias
        keys = lax.stop_gradient(keys)
        return keys if self.config.groups is None else limit_to_groups(keys, self.config.groups)

    def uniform(self, width: int) -> Float[Array, "batch seq width"]:
        """Noise that depends on neither batching nor padding."""
        return token_uniform(self.key, self.real, Stream.SELECTION, width)


def largest(keys: Array, k: int) -> Array:
    """Indices of the k largest keys, best first. Ties go to the lower index."""
    keys = lax.stop_gradient(keys)
    return lax.top_k(jnp.where(keys == 0, 0, keys), k)[1]  # top_k ranks -0.0 below 0.0.


def limit_to_groups(keys: Array, groups: "Groups") -> Array:
    grouped = keys.reshape(*keys.shape[:-1], groups.count, -1)
    rating = lax.top_k(grouped, groups.rated_by)[0].sum(-1)
    kept = (largest(rating, groups.keep)[..., None] == jnp.arange(groups.count)).any(-2)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(keys.shape)


def default_hash_table(vocab_size: int, config: "RouterConfig") -> Int[Array, "vocab k"]:
    return _consecutive(jnp.arange(vocab_size), config)


def _consecutive(first: Array, config: "RouterConfig") -> Array:
    return (first[..., None] + jnp.arange(config.top_k)) % config.total_experts


def _top_k(candidates: Candidates) -> Experts:
    return largest(candidates.keys, candidates.config.top_k)


def _hash(candidates: Candidates) -> Experts:
    if candidates.token_ids is None:
        raise InputError("select='hash' routes by token id: pass token_ids=")
    if candidates.hash_table is None:
        return _consecutive(candidates.token_ids, candidates.config)
    table = candidates.hash_table.at[candidates.token_ids]
    return table.get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _fixed(candidates: Candidates) -> Experts:
    tokens = jnp.arange(candidates.real.size).reshape(candidates.real.shape)
    return _consecutive(tokens * candidates.config.top_k, candidates.config)


def _sinkhorn(candidates: Candidates) -> Experts:
    if not candidates.train:
        return _top_k(candidates)
    logits = lax.stop_gradient(candidates.logits)
    return largest(logits + sinkhorn_offsets(logits, candidates.real), candidates.config.top_k)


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
