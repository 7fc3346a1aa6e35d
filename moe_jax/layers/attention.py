"""Causal grouped-query attention."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers, require_numbers
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.dense_attention import dense_attention
from moe_jax.layers.basic import Linear, RMSNorm, layer_input, model_cut
from moe_jax.layers.calling import call_layer, decode_layer
from moe_jax.layers.rope import Rope
from moe_jax.sharding import Axes, Cut, Layout, Shard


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
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation, has_pallas=False)
        self.d_model, self.config, self.implementation = d_model, config, implementation
        self.axes = axes
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}
        init["bias"] = config.bias
        width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        model, heads = model_cut(d_model), Cut("tensor", config.num_heads, "num_heads")
        kv_heads = Cut("tensor", config.num_kv_heads)
        self.query = Linear(d_model, width, (model, heads), **init)
        self.key = Linear(d_model, kv_width, (model, kv_heads), **init)
        self.value = Linear(d_model, kv_width, (model, kv_heads), **init)
        self.output = Linear(width, d_model, (heads, model), **init)
        if config.qk_norm:
            self.query_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)
            self.key_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], None]:
        """Returns the output and, like every layer, its stats: here there are none."""
        x = layer_input(x, self.d_model)
        return call_layer(Attention.on_shard, self, Layout.of(self.axes), x, segment_ids)

    def on_shard(self, x: Array, shard: Shard) -> tuple[Array, None]:
        layout, documents = shard.layout, shard.gathered_documents
        x = layout.gather_tokens(shard.documents.zero_padding(x))
        queries, *own = self._project(x, documents.position)
        keys, values = (layout.context_pieces.gather(self._own_heads(kv, layout)) for kv in own)
        stop = documents.start + documents.position + documents.real
        heads = self._attend(queries, keys, values, documents.start, stop)
        return self.output.reduce(heads, layout), None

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
        return decode_layer(self, layer_input(x, self.d_model), cache, segment_ids)

    def decode_on_shard(
        self, x: Array, shard: Shard, cache: KeyValueCache
    ) -> tuple[Array, KeyValueCache]:
        x, real = shard.rows.zero_padding(x), shard.rows.real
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
        y = self.output(self._attend(queries, cache.keys, cache.values, jnp.zeros_like(stop), stop))
        return jnp.where((cache.length > capacity)[:, None, None], jnp.nan, y), cache

    def _project(self, x: Array, position: Array) -> tuple[Array, Array, Array]:
        heads = (*x.shape[:2], -1, self.config.head_dim)
        queries, keys, values = (f(x).reshape(heads) for f in (self.query, self.key, self.value))
        if self.config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        rotate = self.config.rope.rotate_halves
        return rotate(queries, position), rotate(keys, position), values

    def _own_heads(self, kv: Array, layout: Layout) -> Array:
        """Key heads that the mesh does not divide are on every device: picks those it reads."""
        config, devices = self.config, layout.size(layout.tensor)
        if config.num_kv_heads % devices == 0:
            return kv
        own, group = config.num_heads // devices, config.num_heads // config.num_kv_heads
        query_heads = layout.tensor_index * own + jnp.arange(0, own, math.gcd(own, group))
        return kv[:, :, query_heads // group]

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
        return heads.reshape(*heads.shape[:2], -1)
