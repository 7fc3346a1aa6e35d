"""Causal grouped-query attention."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.dense_attention import dense_attention
from moe_jax.layers.basic import Linear, RMSNorm, layer_input
from moe_jax.layers.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    kind: Literal["grouped"] = "grouped"
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope = Rope()  # noqa: RUF009 (frozen)
    window: int | None = None
    """Tokens that a query sees, itself included; None is the whole document."""
    scale: float | None = None
    """Of the logits; None is `head_dim ** -0.5`."""
    qk_norm: bool = False
    bias: bool = False

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "num_kv_heads", "head_dim")
        require(self.head_dim % 2 == 0, f"head_dim must be even for RoPE, got {self.head_dim}")
        require(
            self.num_heads % self.num_kv_heads == 0,
            f"num_kv_heads ({self.num_kv_heads}) must divide num_heads ({self.num_heads})",
        )
        if self.window is not None:
            require_integers(self, "window")
        if self.scale is not None:
            require_numbers(self, "scale")


class KeyValueCache(NamedTuple):
    length: Int[Array, " batch"]
    keys: Float[Array, "batch capacity kv_heads d"]
    values: Float[Array, "batch capacity kv_heads d"]


class Attention(nnx.Module):
    def __init__(
        self,
        d_model: int,
        config: AttentionConfig,
        *,
        norm_eps: float = 1e-6,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation, has_pallas=False)
        self.d_model, self.config, self.implementation = d_model, config, implementation
        options: dict[str, Any] = {"bias": config.bias, "param_dtype": param_dtype, "rngs": rngs}
        self.query = Linear(d_model, config.num_heads * config.head_dim, **options)
        self.key = Linear(d_model, config.num_kv_heads * config.head_dim, **options)
        self.value = Linear(d_model, config.num_kv_heads * config.head_dim, **options)
        self.output = Linear(config.num_heads * config.head_dim, d_model, **options)
        if config.qk_norm:
            self.query_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)
            self.key_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], None]:
        """Returns the output and, like every layer, its stats: here there are none."""
        x, documents = layer_input(x, segment_ids, self.d_model)
        stop = documents.start + documents.position + documents.real
        return self._attend(*self._project(x, documents.position), documents.start, stop), None

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KeyValueCache:
        zeros = jnp.zeros((batch, capacity, self.config.num_kv_heads, self.config.head_dim), dtype)
        return KeyValueCache(jnp.zeros(batch, jnp.int32), zeros, zeros)

    def decode(
        self,
        x: Float[Array, "batch seq d_model"],
        cache: KeyValueCache,
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], KeyValueCache]:
        """Continues each row's document. A row that overruns the cache gives NaN."""
        x, (real, _, _) = layer_input(x, segment_ids, self.d_model)
        capacity = cache.keys.shape[1]
        position = cache.length[:, None] + jnp.cumsum(real, axis=1) - real
        queries, keys, values = self._project(x, position)
        slots = jnp.arange(len(x))[:, None], jnp.where(real, position, capacity)
        cache = KeyValueCache(
            cache.length + real.sum(1, dtype=jnp.int32),
            cache.keys.at[slots].set(keys, mode="drop"),
            cache.values.at[slots].set(values, mode="drop"),
        )
        stop = jnp.where(real, jnp.minimum(position + 1, capacity), 0)
        y = self._attend(queries, cache.keys, cache.values, jnp.zeros_like(stop), stop)
        return jnp.where((cache.length > capacity)[:, None, None], jnp.nan, y), cache

    def _project(self, x: Array, position: Array) -> tuple[Array, Array, Array]:
        heads = (*x.shape[:2], -1, self.config.head_dim)
        queries, keys, values = (f(x).reshape(heads) for f in (self.query, self.key, self.value))
        if self.config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        rotate = self.config.rope.rotate_halves
        return rotate(queries, position), rotate(keys, position), values

    def _attend(
        self, queries: Array, keys: Array, values: Array, first: Array, stop: Array
    ) -> Array:
        if self.config.window:
            first = jnp.maximum(first, stop - self.config.window)
        heads = dense_attention(
            queries,
            keys,
            values,
            Span(first, stop),
            scale=self.config.scale or self.config.head_dim**-0.5,
            use_reference=self.implementation == "reference",
        )
        return self.output(heads.reshape(*heads.shape[:2], -1))
