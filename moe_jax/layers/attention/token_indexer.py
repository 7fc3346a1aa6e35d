"""DSA's lightning indexer, which ranks single tokens, or pools of neighbouring ones."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.documents import Documents
from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import ceil_div
from moe_jax.kernels.indexer import IndexInputs, Target
from moe_jax.layers.attention.indexer import IndexerConfig
from moe_jax.layers.attention.kv_cache import KVCache, keys_so_far
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import Linear
from moe_jax.layers.norms import LayerNorm
from moe_jax.sharding import Context


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenIndexerConfig(IndexerConfig):
    """An indexer that picks `top_k` tokens for each query, by default DeepSeek-V3.2's."""

    top_k: int = 2048
    target: Target = "selected"
    pool: int = 1
    """Tokens that share one key and are selected together, counted from a document's first.
    A query also sees those of its own pool while that is incomplete.
    """
    rope_pairs: Literal["halves", "adjacent"] = "halves"
    rope_channels: Literal["first", "last"] = "first"
    norm_eps: float = 1e-6
    """Of the keys' LayerNorm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integers(self, "pool")
        require_numbers(self, "norm_eps")
        require_choice("rope_pairs", self.rope_pairs, ("halves", "adjacent"))
        require_choice("rope_channels", self.rope_channels, ("first", "last"))
        require(self.top_k % self.pool == 0, f"pool ({self.pool}) must divide top_k ({self.top_k})")

    def tokens_of(
        self, choices: Int[Array, "batch seq k"], documents: Documents
    ) -> Int[Array, "batch seq top_k"]:
        """From pools counted in a document to tokens counted in the sequence. -1 is none."""
        first = documents.start[..., None] + choices * self.pool
        tokens = jnp.where(choices[..., None] < 0, -1, first[..., None] + jnp.arange(self.pool))
        return lax.collapse(tokens, 2)

    def unpooled_tokens(self, documents: Documents) -> Int[Array, "batch seq pool_less_one"]:
        """Those since the last complete pool."""
        seen = _seen(documents)[..., None]
        position = seen // self.pool * self.pool + jnp.arange(self.pool - 1)
        return jnp.where(position < seen, documents.start[..., None] + position, -1)


class TokenIndexer(nnx.Module):
    """Projects tokens to the operands of `select_entries`, for a `SparseLatentAttentionConfig`."""

    def __init__(self, d_model: int, config: Any, init: Init) -> None:
        self.config, own = config, config.indexer
        self.query = Linear(config.query_rank, own.num_heads * own.head_dim, init)
        self.key = Linear(d_model, own.head_dim, init)
        self.key_norm = LayerNorm(own.head_dim, init.in_float32._replace(norm_eps=own.norm_eps))
        self.weights = Linear(d_model, own.num_heads, init.in_float32)
        if own.pool > 1:
            self.gate = Linear(d_model, own.head_dim, init)
            self.phase_bias = nnx.Param(jnp.zeros((own.pool, own.head_dim), jnp.float32))

    def __call__(
        self,
        x: Float[Array, "batch own d_model"],
        query_latent: Float[Array, "batch own query_rank"],
        ctx: Context,
        cache: KVCache | None,
    ) -> tuple[IndexInputs, Span, Any]:
        """Also the keys that each token sees, and the cache's next arrays.

        No gradient passes back into the model.
        """
        own, documents = self.config.indexer, ctx.documents
        x, query_latent = lax.stop_gradient((x, query_latent))
        queries = self.query(query_latent).reshape(*x.shape[:2], own.num_heads, own.head_dim)
        queries = self._rotate(queries, documents.position)
        weights = self.weights.in_float32(x) * (own.num_heads * own.head_dim) ** -0.5
        keys = self._rotate(self.key_norm(self.key(x)), documents.position)
        if own.pool == 1:
            (keys,), visible, _ = keys_so_far(ctx, cache, keys)
            return IndexInputs(queries, weights, keys), visible, (keys,)

        (tokens,), _, _ = keys_so_far(ctx, cache, jnp.concatenate([keys, self.gate(x)], axis=-1))
        if cache is None:
            keys = self._pool_sequences(tokens, ctx.sequences)
            first = ctx.layout.shards.take(self._pools_before(ctx.sequences))
        else:
            keys, first = self._pool_new(tokens, cache, x.shape[1]), documents.start
        visible = Span(first, first + _seen(documents) // own.pool)
        return IndexInputs(queries, weights, keys), visible, (tokens, keys)

    def by_token(self, index: IndexInputs, ctx: Context) -> tuple[IndexInputs, Span]:
        """With each token given its pool's key, so that the loss can compare token by token.

        That adds a term which no weight of the indexer changes, and leaves the gradient.
        """
        pool, whole, own = self.config.indexer.pool, ctx.sequences, ctx.documents
        if pool > 1:
            pools = (self._pools_before(whole) + whole.position // pool)[..., None]
            index = index._replace(keys=jnp.take_along_axis(index.keys, pools, 1, mode="clip"))
        return index, Span(own.start, own.start + _seen(own) // pool * pool)

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> tuple[Array, ...]:
        """Each token's key; or its key and gate, and then each pool's key."""
        pool, width = self.config.indexer.pool, self.config.indexer.head_dim
        keys = jnp.zeros((batch, ceil_div(capacity, pool), width), dtype)
        return (keys,) if pool == 1 else (jnp.zeros((batch, capacity, 2 * width), dtype), keys)

    def _rotate(self, x: Array, position: Array) -> Array:
        own, width = self.config.indexer, self.config.rope_dim
        start = 0 if own.rope_channels == "first" else own.head_dim - width
        return self.config.rotate(x, position, start, own.rope_pairs)

    def _pools_ended(self, whole: Documents) -> Int[Array, "batch seq"]:
        ends_one = whole.real & (_seen(whole) % self.config.indexer.pool == 0)
        return jnp.cumsum(ends_one, axis=1, dtype=jnp.int32)

    def _pools_before(self, whole: Documents) -> Int[Array, "batch seq"]:
        """Those of earlier documents in the sequence."""
        return self._pools_ended(whole) - _seen(whole) // self.config.indexer.pool

    def _pool_sequences(self, tokens: Array, whole: Documents) -> Array:
        """The complete pools of all documents, end to end."""
        pool = self.config.indexer.pool
        numbers = jnp.arange(ceil_div(tokens.shape[1], pool)) + 1
        last = jax.vmap(jnp.searchsorted, (0, None))(self._pools_ended(whole), numbers)
        return self._pool(tokens, last - (pool - 1))

    def _pool_new(self, tokens: Array, cache: KVCache, added: int) -> Array:
        """Rewrites the cached pools that the new tokens may reach."""
        pool = self.config.indexer.pool
        slots = cache.length[:, None] // pool + jnp.arange(ceil_div(added, pool))
        rows = jnp.arange(len(tokens))[:, None]
        return cache.arrays[1].at[rows, slots].set(self._pool(tokens, slots * pool), mode="drop")

    def _pool(self, tokens: Array, first: Int[Array, "batch pools"]) -> Array:
        """Each channel is a softmax-weighted mean of a pool's keys."""
        members = first[..., None] + jnp.arange(self.config.indexer.pool)
        pooled = tokens.at[jnp.arange(len(tokens))[:, None, None], members].get(mode="clip")
        keys, gates = jnp.split(pooled.astype(jnp.float32), 2, axis=-1)
        shares = jax.nn.softmax(gates + self.phase_bias[...], axis=2)
        return (shares * keys).sum(2).astype(tokens.dtype)


def _seen(documents: Documents) -> Int[Array, "batch seq"]:
    """The tokens of its document so far; none for padding."""
    return documents.position + documents.real
