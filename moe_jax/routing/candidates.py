"""What a selector is, and what it reads: each token's keys, its groups of experts, and noise."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from moe_jax.documents import Documents
from moe_jax.errors import InputError, require, require_choice, require_integers, require_shape


class Candidates(NamedTuple):
    """All that a selector may read to choose experts.

    On a mesh it sees one device's tokens, and `documents.extent.axes` names the axes that hold
    the others.
    """

    config: Any
    """The `RouterConfig`."""
    logits: Float[Array, "batch seq experts"]
    scores: Float[Array, "batch seq experts"]
    documents: Documents
    bias: Float[Array, " experts"] | None = None
    token_ids: Int[Array, "batch seq"] | None = None
    hash_table: Int[Array, "vocab k"] | None = None
    key: Array | None = None
    train: bool = True

    @property
    def real(self) -> Bool[Array, "batch seq"]:
        """False on padding."""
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
        """Noise on (0, 1) that depends on neither batching, padding nor the mesh."""
        return token_uniform(self.key, self.documents, Stream.SELECTION, width)


@dataclasses.dataclass(frozen=True)
class Selector:
    """A way of choosing experts, and what the library must know of it. Pass it as `select=`."""

    choose: Callable[[Candidates], Any]
    """Gives each token's distinct experts, [batch, seq, top_k] with -1 for none, which are then
    weighted by their scores; or a pair of those experts and weights of its own."""
    _: dataclasses.KW_ONLY
    reads: Literal["keys", "scores", "token_ids", "position"] = "keys"
    """Only "keys" obey a bias and groups. With "token_ids", a layer may keep a hash table."""
    draws_noise: bool = False
    pools_tokens: bool = False
    """Whether a token's choice depends on other tokens, which rules out batch invariance."""
    top_k_in_eval: bool = False
    """Whether it is a plain top-k outside training, so that an export can call it one."""
    width: Callable[[Any], int] | None = None
    """From the config, the columns that `choose` may give in place of `top_k`."""
    max_load: Callable[[Candidates], int | None] | None = None
    """A static bound on the tokens that `choose` gives one expert, in the global batch."""
    weigh_replay: Callable[[Candidates, Array], Array] | None = None
    """The weights of replayed experts, if they are not their scores."""
    check: Callable[[Any], None] | None = None
    """Refuses a config that this selector cannot serve."""

    def __post_init__(self) -> None:
        require(callable(self.choose), f"a Selector needs a function, got {self.choose!r}")
        require_choice("reads", self.reads, ("keys", "scores", "token_ids", "position"))

    def __call__(self, candidates: Candidates) -> Any:
        return self.choose(candidates)


def top_k(candidates: Candidates) -> Int[Array, "batch seq k"]:
    """Token choice: each token takes the experts with its largest keys."""
    return largest(candidates.keys_for(candidates.config.top_k), candidates.config.top_k)


def largest(keys: Array, k: int) -> Array:
    """Indices of the k largest keys, best first. Ties go to the lower index."""
    keys = lax.stop_gradient(keys)
    return lax.top_k(jnp.where(keys == 0, 0, keys), k)[1]  # top_k ranks -0.0 below 0.0.


@dataclasses.dataclass(frozen=True)
class Groups:
    """Group-limited routing: a token chooses within the best `keep` of `count` runs of experts."""

    count: int
    keep: int
    rated_by: int = 1
    """A group's rating is the sum of this many of its largest keys."""

    def __post_init__(self) -> None:
        require_integers(self, "count", "keep", "rated_by")
        require(
            self.keep <= self.count,
            f"groups.keep ({self.keep}) exceeds groups.count ({self.count})",
        )


def limit_to_groups(
    keys: Float[Array, "*tokens experts"], groups: Groups, top_k: int | None = None
) -> Float[Array, "*tokens experts"]:
    """Minus infinity outside the kept groups.

    With `top_k`, also on keys known to miss the top k, which makes ranking the rest faster.
    """
    grouped = keys.reshape(*keys.shape[:-1], groups.count, -1)
    leaders = _leaders(grouped, groups.rated_by)
    best_groups = largest(sum(leaders[1:], leaders[0]), groups.keep)
    kept = (best_groups[..., None] == jnp.arange(groups.count)).any(-2)
    floor = jnp.full_like(keys[..., :1], -jnp.inf)
    if top_k is not None and top_k <= groups.keep * groups.rated_by:
        floor = jnp.where(kept, leaders[-1], jnp.inf).min(-1, keepdims=True)
    floor = jnp.where(kept, floor, jnp.inf)
    return jnp.where(grouped < floor[..., None], -jnp.inf, grouped).reshape(keys.shape)


def _leaders(keys: Array, count: int) -> tuple[Array, ...]:
    """The largest keys, best first. One reduction is much faster than a top-k of short rows."""
    if count == 1:
        return (keys.max(-1),)
    if count > 2:
        return jnp.unstack(lax.top_k(keys, count)[0], axis=-1)

    def best_two(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))

    none = jnp.array(-jnp.inf, keys.dtype)
    return lax.reduce((keys, jnp.full_like(keys, none)), (none, none), best_two, (keys.ndim - 1,))


class Stream(enum.IntEnum):
    JITTER = 0
    SELECTION = 1
    CAPACITY = 2


def row_keys(key: Array, rows: int) -> Key[Array, " rows"]:
    """One key per sequence. Pass a slice of these to run part of a batch with the same noise."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        require_shape("key", key.ravel(), (rows,))
        return key.ravel()
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))


def token_uniform(
    key: Array | None, documents: Documents, stream: Stream, width: int
) -> Float[Array, "batch seq width"]:
    """Uniform on (0, 1), keyed by the sequence and the number of real tokens before this one."""
    if key is None:
        raise InputError(
            f"this router draws {stream.name.lower()} noise in training: pass key=, or train=False"
        )

    def draw(row_key: Array, position: Array) -> Array:
        token_key = jax.random.fold_in(jax.random.fold_in(row_key, int(stream)), position)
        return jax.random.uniform(token_key, (width,), jnp.float32, minval=2.0**-25)

    over_tokens: Callable[..., Any] = jax.vmap(jax.vmap(draw, (None, 0)))
    return over_tokens(row_keys(key, len(documents.real)), documents.real_before)
