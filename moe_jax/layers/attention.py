"""Causal grouped-query attention."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.kernels.attention import Causal, dense_attention
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.layers.basic import Linear, RMSNorm, init_sink, layer_input, model_cut
from moe_jax.layers.cache import CacheStep
from moe_jax.layers.calling import call_layer, decode_layer
from moe_jax.layers.rope import Rope
from moe_jax.sharding import Axes, Cut, Layout, Shard, ShardedModule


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
    rope_dim: int | None = None
    """The leading channels of a head that turn; None is all."""
    qk_norm: bool | Literal["all_heads"] = False
    """Whether queries and keys are normed: each head alone, or all of them together."""
    clip: float | None = None
    """Bounds queries, keys and values."""
    bias: bool = False
    """Of the query, key and value projections."""
    output_bias: bool = False
    sink: bool = False
    """Whether each head has a learned logit that takes mass from the keys."""

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "num_kv_heads", "head_dim")
        if self.rope_dim is not None:
            require_integers(self, "rope_dim")
        turning = self.rope_dim or self.head_dim
        require(
            turning % 2 == 0 and turning <= self.head_dim,
            f"RoPE turns an even number of head_dim's {self.head_dim} channels, not {turning}",
        )
        require_choice("qk_norm", self.qk_norm, (False, True, "all_heads"))
        require(
            self.num_heads % self.num_kv_heads == 0,
            f"num_kv_heads ({self.num_kv_heads}) must divide num_heads ({self.num_heads})",
        )
        if self.window is not None:
            require_integers(self, "window")
        require_numbers(
            self, *(name for name in ("scale", "clip") if getattr(self, name) is not None)
        )


class KeyValueCache(NamedTuple):
    length: Int[Array, " batch"]
    keys: Float[Array, "batch capacity kv_heads d"]
    values: Float[Array, "batch capacity kv_heads d"]


class CausalAttention(ShardedModule):
    """The public calls of an attention that has no stats and makes no choices."""

    d_model: int
    axes: Axes | None
    on_shard: Callable[..., tuple[Array, None, None]]

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], None]:
        """Returns the output and, like every layer, its stats: here there are none."""
        x = layer_input(x, self.d_model)
        return call_layer(type(self).on_shard, self, Layout.of(self.axes), x, segment_ids)

    def decode(
        self,
        x: Float[Array, "batch seq d_model"],
        cache: Any,
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], Any]:
        """Continues each row's document. A row that overruns the cache gives NaN."""
        return decode_layer(self, layer_input(x, self.d_model), cache, segment_ids)


class Attention(CausalAttention):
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
        check_implementation(implementation)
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
        init["bias"] = config.output_bias
        self.output = Linear(width, d_model, (heads, model), **init)
        if config.qk_norm:
            widths = (width, kv_width) if config.qk_norm == "all_heads" else (config.head_dim,) * 2
            self.query_norm = RMSNorm(widths[0], eps=norm_eps, param_dtype=param_dtype)
            self.key_norm = RMSNorm(widths[1], eps=norm_eps, param_dtype=param_dtype)
        self.sink = init_sink(config.num_heads, heads, axes) if config.sink else None

    def on_shard(self, x: Array, shard: Shard) -> tuple[Array, None, None]:
        layout, documents = shard.layout, shard.gathered_documents
        x = layout.gather_tokens(shard.documents.zero_padding(x))
        queries, *own = self._project(x, documents.position, layout)
        keys, values = (layout.context_pieces.gather(self._own_heads(kv, layout)) for kv in own)
        stop = documents.start + documents.position + documents.real
        causal = causal_pattern(shard, self.config.window)
        heads = self._attend(queries, keys, values, documents.start, stop, causal)
        return self.output.reduce(heads, layout), None, None

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KeyValueCache:
        zeros = jnp.zeros((batch, capacity, self.config.num_kv_heads, self.config.head_dim), dtype)
        return KeyValueCache(jnp.zeros(batch, jnp.int32), zeros, zeros)

    def decode_on_shard(
        self, x: Array, shard: Shard, cache: KeyValueCache
    ) -> tuple[Array, KeyValueCache, None]:
        step = CacheStep(cache.length, shard.rows.real, cache.keys.shape[1])
        x = shard.rows.zero_padding(x)
        queries, keys, values = self._project(x, step.position, shard.layout)
        keys, values = step.write(cache.keys, keys), step.write(cache.values, values)
        y = self.output(self._attend(queries, keys, values, *step.span))
        return step.checked(y), KeyValueCache(step.next_length, keys, values), None

    def _project(self, x: Array, position: Array, layout: Layout) -> tuple[Array, Array, Array]:
        config = self.config
        heads = (*x.shape[:2], -1, config.head_dim)
        queries, keys, values = (f(x).reshape(heads) for f in (self.query, self.key, self.value))
        if config.qk_norm == "all_heads":
            queries = _norm_over_heads(self.query_norm, queries, layout)
            keys = _norm_over_heads(self.key_norm, keys, layout)
        elif config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if config.clip:
            queries, keys, values = (
                a.clip(-config.clip, config.clip) for a in (queries, keys, values)
            )
        rotate, width = config.rope.rotate_halves, config.rope_dim or config.head_dim
        return rotate(queries, position, width), rotate(keys, position, width), values

    def _own_heads(self, kv: Array, layout: Layout) -> Array:
        """Key heads that the mesh does not divide are on every device: picks those it reads."""
        config, devices = self.config, layout.size(layout.tensor)
        if config.num_kv_heads % devices == 0:
            return kv
        own, group = config.num_heads // devices, config.num_heads // config.num_kv_heads
        query_heads = layout.tensor_index * own + jnp.arange(0, own, math.gcd(own, group))
        return kv[:, :, query_heads // group]

    def _attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        origin: Array,
        stop: Array,
        causal: Causal | None = None,
    ) -> Array:
        first = jnp.maximum(origin, stop - self.config.window) if self.config.window else origin
        heads = dense_attention(
            queries,
            keys,
            values,
            Span(first, stop),
            scale=self.config.scale or self.config.head_dim**-0.5,
            sink=None if self.sink is None else self.sink[...],
            causal=causal,
            origin=origin,
            implementation=self.implementation,
        )
        return heads.reshape(*heads.shape[:2], -1)


def causal_pattern(shard: Shard, window: int | None) -> Causal | None:
    """None under context parallelism, where a device's queries are only some of the keys."""
    documents = shard.rows.start if shard.rows.extent.packed else None
    return None if shard.layout.context else Causal(window, documents)


def _norm_over_heads(norm: RMSNorm, x: Float[Array, "batch seq heads d"], layout: Layout) -> Array:
    flat, gain = lax.collapse(x, 2), norm.gain[...]
    if flat.shape[-1] == len(gain):
        return norm(flat).reshape(x.shape)
    squares = lax.psum(jnp.sum(flat.astype(jnp.float32) ** 2, -1, keepdims=True), layout.tensor)
    own_gain = gain.reshape(-1, flat.shape[-1])[layout.tensor_index]
    normed = flat * lax.rsqrt(squares / len(gain) + norm.eps) * own_gain
    return normed.astype(x.dtype).reshape(x.shape)
