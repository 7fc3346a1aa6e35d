"""Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434).

All heads' keys and values come from one narrow vector per token, so that vector is all that
a cache keeps and all that context parallelism gathers.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.attention import Causal, dense_attention
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.products import product
from moe_jax.layers.attention import CausalAttention, causal_pattern
from moe_jax.layers.basic import Linear, RMSNorm, model_cut
from moe_jax.layers.cache import CacheStep
from moe_jax.layers.rope import Rope
from moe_jax.sharding import Axes, Cut, Shard


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    kind: Literal["latent"] = "latent"
    num_heads: int
    kv_rank: int
    query_rank: int | None = None
    """None projects the queries directly."""
    head_dim: int = 128
    """A key's channels that do not turn."""
    rope_dim: int = 64
    """Those that do, which all heads share."""
    value_dim: int = 128
    rope: Rope = Rope()  # noqa: RUF009 (frozen)
    rope_pairs: Literal["adjacent", "halves"] = "adjacent"
    scale: float | None = None
    """Of the logits; None is `(head_dim + rope_dim) ** -0.5`."""
    latent_eps: float = 1e-6
    bias: bool = False
    """Of the projections to the latents, and of the output."""

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "kv_rank", "head_dim", "rope_dim", "value_dim")
        require(self.rope_dim % 2 == 0, f"rope_dim must be even, got {self.rope_dim}")
        if self.query_rank is not None:
            require_integers(self, "query_rank")
        if self.scale is not None:
            require_numbers(self, "scale")


class LatentCache(NamedTuple):
    length: Int[Array, " batch"]
    latents: Float[Array, "batch capacity kv_rank_and_rope_dim"]


class LatentAttention(CausalAttention):
    def __init__(
        self,
        d_model: int,
        config: LatentAttentionConfig,
        *,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.d_model, self.config = d_model, config
        self.axes, self.implementation = axes, implementation
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}
        heads = Cut("tensor", config.num_heads, "num_heads")

        def to_heads(d_in: int, width: int) -> Linear:
            return Linear(d_in, config.num_heads * width, (Cut("fsdp", d_in), heads), **init)

        if config.query_rank:
            self.query_down = Linear(d_model, config.query_rank, bias=config.bias, **init)
            self.query_norm = RMSNorm(
                config.query_rank, eps=config.latent_eps, param_dtype=param_dtype
            )
            self.query_up = to_heads(config.query_rank, config.head_dim + config.rope_dim)
        else:
            self.query = to_heads(d_model, config.head_dim + config.rope_dim)
        self.kv_down = Linear(d_model, config.kv_rank + config.rope_dim, bias=config.bias, **init)
        self.kv_norm = RMSNorm(config.kv_rank, eps=config.latent_eps, param_dtype=param_dtype)
        self.kv_up = to_heads(config.kv_rank, config.head_dim + config.value_dim)
        width, cuts = config.num_heads * config.value_dim, (heads, model_cut(d_model))
        self.output = Linear(width, d_model, cuts, bias=config.bias, **init)

    def on_shard(self, x: Array, shard: Shard) -> tuple[Array, None, None]:
        layout, gathered = shard.layout, shard.gathered_documents
        x = shard.documents.zero_padding(x)
        queries = self._queries(layout.gather_tokens(self._query_latent(x)), gathered.position)
        latents = layout.pieces.gather(self._latents(x, shard.documents.position))
        span = Span(gathered.start, gathered.start + gathered.position + gathered.real)
        if is_batch_invariant():  # The two forms round differently, and decoding has only this one.
            heads = self._attend_to_latents(queries, latents, span)
        else:
            heads = self._attend(queries, *self._expand(latents), span, causal_pattern(shard, None))
        return self.output.reduce(lax.collapse(heads, 2), layout), None, None

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> LatentCache:
        shape = batch, capacity, self.config.kv_rank + self.config.rope_dim
        return LatentCache(jnp.zeros(batch, jnp.int32), jnp.zeros(shape, dtype))

    def decode_on_shard(
        self, x: Array, shard: Shard, cache: LatentCache
    ) -> tuple[Array, LatentCache, None]:
        x = shard.rows.zero_padding(x)
        step = CacheStep(cache.length, shard.rows.real, cache.latents.shape[1])
        latents = step.write(cache.latents, self._latents(x, step.position))
        queries = self._queries(self._query_latent(x), step.position)
        y = self.output(lax.collapse(self._attend_to_latents(queries, latents, step.span), 2))
        return step.checked(y), LatentCache(step.next_length, latents), None

    def _expand(self, latents: Array) -> tuple[Array, Array]:
        """Each head's keys and values."""
        config = self.config
        latents, turned = jnp.split(latents, [config.kv_rank], axis=-1)
        shape = (*latents.shape[:2], -1, config.head_dim + config.value_dim)
        keys, values = jnp.split(self.kv_up(latents).reshape(shape), [config.head_dim], axis=-1)
        turned = jnp.broadcast_to(turned[:, :, None], (*keys.shape[:3], config.rope_dim))
        return jnp.concatenate([keys, turned], -1), values

    def _attend_to_latents(self, queries: Array, latents: Array, span: Span) -> Array:
        """The up-projection moves onto the queries and the output, so a cache stays narrow."""
        config, dtype = self.config, queries.dtype
        up = self.kv_up.matrix().astype(dtype).reshape(config.kv_rank, config.num_heads, -1)
        key_up, value_up = jnp.split(up, [config.head_dim], axis=-1)
        plain, turned = jnp.split(queries, [config.head_dim], axis=-1)
        absorbed = product("bshd,rhd->bshr", plain, key_up).astype(dtype)
        queries, keys = jnp.concatenate([absorbed, turned], axis=-1), latents[:, :, None]
        mixed = self._attend(queries, keys, keys[..., : config.kv_rank], span)
        return product("bshr,rhd->bshd", mixed, value_up).astype(dtype)

    def _query_latent(self, x: Array) -> Array:
        return self.query_norm(self.query_down(x)) if self.config.query_rank else x

    def _queries(self, latent: Array, position: Array) -> Array:
        queries = self.query_up(latent) if self.config.query_rank else self.query(latent)
        width = self.config.head_dim + self.config.rope_dim
        return self._rotate_tail(queries.reshape(*position.shape, -1, width), position)

    def _latents(self, x: Array, position: Array) -> Array:
        latent, turning = jnp.split(self.kv_down(x), [self.config.kv_rank], axis=-1)
        return self._rotate_tail(jnp.concatenate([self.kv_norm(latent), turning], -1), position)

    def _rotate_tail(self, x: Array, position: Array) -> Array:
        rope, width = self.config.rope, self.config.rope_dim
        if self.config.rope_pairs == "adjacent":
            return rope.rotate_tail(x, position, width)
        turned = rope.rotate_halves(x[..., -width:], position, width)
        return jnp.concatenate([x[..., :-width], turned], axis=-1)

    def _attend(
        self, queries: Array, keys: Array, values: Array, span: Span, causal: Causal | None = None
    ) -> Array:
        config = self.config
        scale = config.scale or (config.head_dim + config.rope_dim) ** -0.5
        return dense_attention(
            queries,
            keys,
            values,
            span,
            scale=scale,
            causal=causal,
            implementation=self.implementation,
        )
