"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv:2405.04434).

All heads' keys and values come from one narrow vector per token, so that vector is all that
the KV cache keeps and all that context parallelism gathers.
"""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.attention import dense_attention
from moe_jax.kernels.in_place import Slots
from moe_jax.kernels.matmuls import project_groups
from moe_jax.layers.attention.kv_cache import KVCache, causal_pattern, causal_span, keys_in_place
from moe_jax.layers.layer import Init, Layer, LayerConfig, model_split
from moe_jax.layers.linear import Linear, RMSNorm
from moe_jax.layers.rope import Rope
from moe_jax.sharding import Context, Split


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(LayerConfig):
    """MLA: `num_heads` heads whose keys and values come from `kv_rank` values per token."""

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
    rope: Rope | None = Rope()  # noqa: RUF009 (frozen)
    """None turns nothing (NoPE)."""
    rope_pairs: Literal["adjacent", "halves"] = "adjacent"
    scale: float | None = None
    """Of the logits; None is `(head_dim + rope_dim) ** -0.5`."""
    latent_eps: float = 1e-6
    latent_scale: float = 1.0
    """Multiplies the normed latent of the keys and values."""
    bias: bool = False
    """Of the projections to the latents, and of the output."""

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "kv_rank", "head_dim", "value_dim")
        require_integers(self, "rope_dim", at_least=0)
        require_choice("rope_pairs", self.rope_pairs, ("adjacent", "halves"))
        require_numbers(self, "latent_scale")
        require(self.rope_dim % 2 == 0, f"rope_dim must be even, got {self.rope_dim}")
        if self.query_rank is not None:
            require_integers(self, "query_rank")
        if self.scale is not None:
            require_numbers(self, "scale")

    def build(self, d_model: int, **options: Any) -> Layer:
        return LatentAttention(d_model, self, **options)

    def flops(self, seen: np.ndarray) -> dict[str, float]:
        width = self.head_dim + self.rope_dim + self.value_dim
        return {"dense_attention": 2 * self.num_heads * width * seen.mean()}

    def canonical(self) -> dict[str, Any]:
        return super().canonical() | {"scale": self.logit_scale}

    @property
    def logit_scale(self) -> float:
        return self.scale or (self.head_dim + self.rope_dim) ** -0.5

    def rotate(self, x: Array, position: Array, start: int, pairs: str) -> Array:
        """Turns the `rope_dim` channels of [batch, seq, ..., d] from `start` on."""
        if self.rope is None or not self.rope_dim:
            return x
        stop = start + self.rope_dim
        if pairs == "adjacent":
            parts = self.rope.rotate_tail(x[..., :stop], position, self.rope_dim), x[..., stop:]
        else:
            parts = x[..., :start], self.rope.rotate_halves(x[..., start:], position, self.rope_dim)
        return jnp.concatenate(parts, axis=-1)


class LatentAttention(Layer):
    """Causal MLA over [..., seq, d_model], from a `LatentAttentionConfig`. Its stats are None."""

    lora_target = "attention"

    def create_weights(self, init: Init) -> None:
        config, d_model = self.config, self.d_model
        heads = Split("tensor", config.num_heads, "num_heads")
        init = init._replace(norm_eps=config.latent_eps)

        def to_heads(d_in: int, width: int) -> Linear:
            return Linear(d_in, config.num_heads * width, init, (Split("fsdp", d_in), heads))

        if config.query_rank:
            self.query_down = Linear(d_model, config.query_rank, init, bias=config.bias)
            self.query_norm = RMSNorm(config.query_rank, init)
            self.query_up = to_heads(config.query_rank, config.head_dim + config.rope_dim)
        else:
            self.query = to_heads(d_model, config.head_dim + config.rope_dim)
        self.kv_down = Linear(d_model, config.kv_rank + config.rope_dim, init, bias=config.bias)
        self.kv_norm = RMSNorm(config.kv_rank, init)
        self.kv_up = to_heads(config.kv_rank, config.head_dim + config.value_dim)
        width, splits = config.num_heads * config.value_dim, (heads, model_split(d_model))
        self.output = Linear(width, d_model, init, splits, bias=config.bias)

    def forward(self, x: Array, ctx: Context, cache: KVCache | None) -> tuple[Array, None, Any]:
        layout, gathered = ctx.layout, ctx.gathered
        latent = layout.gather_tokens(self._query_latent(x))
        queries = self._queries(latent, gathered.documents.position)
        (latents,), _, cache = keys_in_place(ctx, cache, self._latents(x, ctx.documents.position))
        heads = self._attend_to_all(queries, latents, ctx, cache)
        return self.output.reduce(lax.collapse(heads, 2), layout), None, cache

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        return KVCache.empty(batch, capacity, dtype, (self.config.kv_rank + self.config.rope_dim,))

    def _expand(self, latents: Array) -> tuple[Array, Array]:
        """Each head's keys and values."""
        config = self.config
        latents, turned = jnp.split(latents, [config.kv_rank], axis=-1)
        shape = (*latents.shape[:2], -1, config.head_dim + config.value_dim)
        keys, values = jnp.split(self.kv_up(latents).reshape(shape), [config.head_dim], axis=-1)
        turned = jnp.broadcast_to(turned[:, :, None], (*keys.shape[:3], config.rope_dim))
        return jnp.concatenate([keys, turned], -1), values

    def _attend_to_all(
        self, queries: Array, latents: Any, ctx: Context, cache: Any, sink: Array | None = None
    ) -> Array:
        attend: Any = partial(
            dense_attention,
            span=causal_span(ctx.gathered),
            scale=self.config.logit_scale,
            sink=sink,
            implementation=self.implementation,
        )
        # The two forms round differently, so batch invariance takes the one of decoding.
        if cache is None and not is_batch_invariant():
            return attend(queries, *self._expand(latents), causal=causal_pattern(ctx, cache))
        keys: Any
        if isinstance(latents, Slots) and not is_batch_invariant():  # A slice would copy the cache.
            values = keys = dataclasses.replace(latents, stored=latents.stored[..., None, :])
        else:
            values = (keys := latents[:, :, None])[..., : self.config.kv_rank]
        return self._values_of(attend(self._absorb(queries), keys, values))

    def _absorb(self, queries: Array) -> Array:
        """Queries for the latents themselves: the keys' up-projection moves onto them."""
        plain, turned = jnp.split(queries, [self.config.head_dim], axis=-1)
        key_up = self._up_by_head(queries.dtype)[..., : self.config.head_dim]
        return jnp.concatenate([project_groups(plain, key_up.mT).astype(plain.dtype), turned], -1)

    def _values_of(self, mixed: Array) -> Array:
        """From each head's mean of the latents to its mean of its own values."""
        value_up = self._up_by_head(mixed.dtype)[..., self.config.head_dim :]
        return project_groups(mixed[..., : self.config.kv_rank], value_up).astype(mixed.dtype)

    def _up_by_head(self, dtype: DTypeLike) -> Float[Array, "heads kv_rank keys_and_values"]:
        config = self.config
        shape = config.kv_rank, -1, config.head_dim + config.value_dim
        return self.kv_up.matrix().astype(dtype).reshape(shape).swapaxes(0, 1)

    def _query_latent(self, x: Array) -> Array:
        return self.query_norm(self.query_down(x)) if self.config.query_rank else x

    def _queries(self, latent: Array, position: Array) -> Array:
        queries = self.query_up(latent) if self.config.query_rank else self.query(latent)
        width = self.config.head_dim + self.config.rope_dim
        return self._rotate_tail(queries.reshape(*position.shape, -1, width), position)

    def _latents(self, x: Array, position: Array) -> Array:
        latent, turning = jnp.split(self.kv_down(x), [self.config.kv_rank], axis=-1)
        latent = self.kv_norm(latent.astype(jnp.float32)) * self.config.latent_scale
        return self._rotate_tail(jnp.concatenate([latent.astype(x.dtype), turning], -1), position)

    def _rotate_tail(self, x: Array, position: Array) -> Array:
        config = self.config
        return config.rotate(x, position, x.shape[-1] - config.rope_dim, config.rope_pairs)
