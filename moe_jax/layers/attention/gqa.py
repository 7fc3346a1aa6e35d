"""Causal grouped-query attention (GQA), which includes multi-head and multi-query attention."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.kernels.attention import dense_attention
from moe_jax.kernels.chunks import Span
from moe_jax.layers.attention.kv_cache import KVCache, causal_pattern, keys_in_place
from moe_jax.layers.layer import Init, Layer, LayerConfig, model_split
from moe_jax.layers.linear import Linear, RMSNorm
from moe_jax.layers.norms import ZeroCenteredRMSNorm, rms_normalize
from moe_jax.layers.rope import Rope
from moe_jax.sharding import Context, Layout, Split
from moe_jax.sharding.layout import count_own_key_heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(LayerConfig):
    """GQA: `num_heads` query heads share `num_kv_heads` key and value heads of `head_dim`."""

    kind: Literal["grouped"] = "grouped"
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int | None = None
    """Of a value head; None is `head_dim`."""
    rope: Rope | None = Rope()  # noqa: RUF009 (frozen)
    """None gives no position embedding (NoPE)."""
    rope_pairs: Literal["halves", "adjacent"] = "halves"
    """Which channels turn together. With "adjacent", `rope_dim` counts from a head's end."""
    window: int | None = None
    """Tokens that a query sees, itself included; None is the whole document."""
    scale: float | None = None
    """Of the logits; None is `head_dim ** -0.5`."""
    rope_dim: int | None = None
    """The leading channels of a head that turn; None is all."""
    qk_norm: bool | Literal["all_heads", "zero_centered"] = False
    """Whether queries and keys are normed: by head, all heads together, or by head and 1 + gain."""
    value_norm: bool = False
    """Whether each value head is normed, without a gain."""
    value_scale: float = 1.0
    keys_as_values: bool = False
    """Whether the values are the keys before their norm and RoPE, with no matrix of their own."""
    clip: float | None = None
    """Bounds queries, keys and values."""
    bias: bool = False
    """Of the query, key and value projections."""
    output_bias: bool = False
    sink: bool = False
    """Whether each head has a learned logit that takes mass from the keys."""
    output_gate: bool = False
    """Gated attention: a sigmoid of the input scales each channel of the heads' output."""

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "num_kv_heads", "head_dim")
        optional = "value_dim", "rope_dim", "window"
        require_integers(self, *(name for name in optional if getattr(self, name) is not None))
        turning = self.rope_dim or self.head_dim
        require(
            self.rope is None or (turning % 2 == 0 and turning <= self.head_dim),
            f"RoPE turns an even number of head_dim's {self.head_dim} channels, not {turning}",
        )
        require_choice("qk_norm", self.qk_norm, (False, True, "all_heads", "zero_centered"))
        require_choice("rope_pairs", self.rope_pairs, ("halves", "adjacent"))
        require(
            not self.keys_as_values or self.value_width == self.head_dim,
            f"with keys_as_values, value_dim ({self.value_dim}) is head_dim ({self.head_dim})",
        )
        require(
            self.num_heads % self.num_kv_heads == 0,
            f"num_kv_heads ({self.num_kv_heads}) must divide num_heads ({self.num_heads})",
        )
        require_numbers(self, "value_scale")
        require_numbers(
            self, *(name for name in ("scale", "clip") if getattr(self, name) is not None)
        )

    @property
    def value_width(self) -> int:
        return self.value_dim or self.head_dim

    def build(self, d_model: int, **options: Any) -> Layer:
        return Attention(d_model, self, **options)

    def variant(self, kind: str) -> LayerConfig:
        return dataclasses.replace(self, window=None) if kind == "full" else super().variant(kind)

    def flops(self, seen: np.ndarray) -> dict[str, float]:
        keys = np.minimum(seen, self.window or len(seen)).mean()
        return {"dense_attention": 2 * self.num_heads * (self.head_dim + self.value_width) * keys}

    def canonical(self) -> dict[str, Any]:
        return super().canonical() | {
            "scale": self.scale or self.head_dim**-0.5,
            "rope_dim": self.rope_dim or self.head_dim,
            "value_dim": self.value_width,
        }


class Attention(Layer):
    """Causal GQA over [..., seq, d_model], from an `AttentionConfig`. Its stats are None."""

    lora_target = "attention"

    def create_weights(self, init: Init) -> None:
        config, d_model, model = self.config, self.d_model, model_split(self.d_model)
        width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        heads = Split("tensor", config.num_heads, "num_heads")
        kv_heads = Split("tensor", config.num_kv_heads)
        self.query = Linear(d_model, width, init, (model, heads), bias=config.bias)
        self.key = Linear(d_model, kv_width, init, (model, kv_heads), bias=config.bias)
        mixed, values = (n * config.value_width for n in (config.num_heads, config.num_kv_heads))
        if not config.keys_as_values:
            self.value = Linear(d_model, values, init, (model, kv_heads), bias=config.bias)
        self.output = Linear(mixed, d_model, init, (heads, model), bias=config.output_bias)
        if config.output_gate:
            self.gate = Linear(d_model, mixed, init, (model, heads), bias=config.bias)
        if config.qk_norm:
            widths = (width, kv_width) if config.qk_norm == "all_heads" else (config.head_dim,) * 2
            norm = ZeroCenteredRMSNorm if config.qk_norm == "zero_centered" else RMSNorm
            self.query_norm, self.key_norm = (norm(width, init) for width in widths)
        self.norm_eps = init.norm_eps
        sink = init.in_float32.zeros
        self.sink = sink((config.num_heads,), (heads,), exact=True) if config.sink else None

    def forward(self, x: Array, ctx: Context, cache: KVCache | None) -> tuple[Array, None, Any]:
        config, layout, gathered = self.config, ctx.layout, ctx.gathered
        x = layout.gather_tokens(x)
        queries, *own = self._project(x, gathered.documents.position, layout)
        own = [layout.own_key_heads(kv, config.num_heads, config.num_kv_heads) for kv in own]
        (keys, values), (start, stop), cache = keys_in_place(gathered, cache, *own)
        heads = dense_attention(
            queries,
            keys,
            values,
            Span(jnp.maximum(start, stop - config.window) if config.window else start, stop),
            scale=config.scale or config.head_dim**-0.5,
            sink=None if self.sink is None else self.sink[...],
            causal=causal_pattern(ctx, cache, config.window),
            origin=start,
            implementation=self.implementation,
        )
        mixed = lax.collapse(heads, 2)
        if config.output_gate:
            mixed = (mixed * jax.nn.sigmoid(self.gate.in_float32(x))).astype(x.dtype)
        return self.output.reduce(mixed, layout), None, cache

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        """On a device that has only some heads' weights, it is for those heads."""
        config = self.config
        devices = config.num_heads * config.value_width // self.output.kernel.shape[-2]
        heads = count_own_key_heads(config.num_heads, config.num_kv_heads, devices)
        shapes = (heads, config.head_dim), (heads, config.value_width)
        return KVCache.empty(batch, capacity, dtype, *shapes)

    def _project(self, x: Array, position: Array, layout: Layout) -> tuple[Array, Array, Array]:
        config = self.config
        heads = (*x.shape[:2], -1, config.head_dim)
        queries, keys = self.query(x).reshape(heads), self.key(x).reshape(heads)
        values = keys if config.keys_as_values else self.value(x).reshape(*keys.shape[:3], -1)
        if config.value_norm:
            values = rms_normalize(values, self.norm_eps).astype(x.dtype)
        if config.value_scale != 1:
            values = (values.astype(jnp.float32) * config.value_scale).astype(x.dtype)
        if config.qk_norm == "all_heads":
            queries = _norm_over_heads(self.query_norm, queries, layout)
            keys = _norm_over_heads(self.key_norm, keys, layout)
        elif config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if config.clip:
            queries, keys, values = (
                a.clip(-config.clip, config.clip) for a in (queries, keys, values)
            )
        if (rope := config.rope) is None:
            return queries, keys, values
        rotate = rope.rotate_halves if config.rope_pairs == "halves" else rope.rotate_tail
        width = config.rope_dim or config.head_dim
        return rotate(queries, position, width), rotate(keys, position, width), values


def _norm_over_heads(norm: RMSNorm, x: Float[Array, "batch seq heads d"], layout: Layout) -> Array:
    flat, gain = lax.collapse(x, 2), norm.gain[...]
    if flat.shape[-1] == len(gain):
        return norm(flat).reshape(x.shape)
    squares = lax.psum(jnp.sum(flat.astype(jnp.float32) ** 2, -1, keepdims=True), layout.tensor)
    own_gain = gain.reshape(-1, flat.shape[-1])[layout.tensor_index]
    normed = flat * lax.rsqrt(squares / len(gain) + norm.eps) * own_gain
    return normed.astype(x.dtype).reshape(x.shape)
