"""What the recurrent layers share: projections, a short convolution, the recurrence, a cache."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_integers
from moe_jax.kernels.recurrence import linear_recurrence, recurrence_in_pieces
from moe_jax.layers.layer import Init, Layer, LayerConfig, model_split
from moe_jax.layers.linear import Linear
from moe_jax.layers.recurrent.parts import ShortConvolution
from moe_jax.sharding import Context, Layout, Split


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(LayerConfig):
    """Each of `num_heads` heads has a state of [key_dim, value_dim]."""

    has_delta_rule: ClassVar[bool] = True

    num_heads: int
    num_key_heads: int | None = None
    """Consecutive heads share queries and keys. None gives each its own."""
    key_dim: int = 128
    value_dim: int = 128
    conv_width: int = 4
    """Tokens that the convolution sees."""

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "key_dim", "value_dim", "conv_width")
        if self.num_key_heads is not None:
            require_integers(self, "num_key_heads")
        require(
            self.num_heads % self.key_heads == 0,
            f"num_key_heads ({self.key_heads}) must divide num_heads ({self.num_heads})",
        )

    @property
    def key_heads(self) -> int:
        return self.num_key_heads or self.num_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of all heads' queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.num_heads * self.value_dim

    def flops(self, seen: np.ndarray) -> dict[str, float]:
        """A token writes the state and reads it, and the delta rule reads it once more."""
        state = self.num_heads * self.key_dim * self.value_dim
        return {"recurrence": 2.0 * (2 + self.has_delta_rule) * state}

    def canonical(self) -> dict[str, Any]:
        return super().canonical() | {"num_key_heads": self.key_heads}


class RecurrentCache(NamedTuple):
    """Its size does not depend on the `length`."""

    length: Int[Array, " batch"]
    state: Float[Array, "batch heads key_dim value_dim"]
    history: tuple[Float[Array, "batch conv_width-1 width"], ...]
    """The last inputs of the three convolutions."""


class RecurrentLayer(Layer):
    """A kind calls `create_streams`, adds its own weights, and defines `operands` and `gated`."""

    lora_target, full_precision = "attention", ("step", "step_down", "step_up", "beta")

    def create_streams(self, init: Init, bias: bool = False, conv_bias: bool = False) -> None:
        config, model = self.config, model_split(self.d_model)
        key_heads = Split("tensor", config.key_heads)
        streams = list(zip(config.widths, (key_heads, key_heads, self.heads), strict=True))
        self.query, self.key, self.value = (
            Linear(self.d_model, width, init, (model, split), bias=bias) for width, split in streams
        )
        self.query_conv, self.key_conv, self.value_conv = (
            ShortConvolution(config.conv_width, *stream, init, bias=conv_bias) for stream in streams
        )
        self.output = Linear(config.widths[2], self.d_model, init, (self.heads, model), bias=bias)

    def operands(self, x: Array, queries: Array, keys: Array, values: Array) -> tuple[Array, ...]:
        """The arguments of `linear_recurrence`, from the convolutions' heads."""
        raise NotImplementedError

    def gated(self, x: Array, outputs: Array, values: Array, layout: Layout) -> Array:
        """The recurrence's [batch, seq, heads, value_dim] outputs, normed and gated."""
        raise NotImplementedError

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, None, Any]:
        config, layout, gathered = self.config, ctx.layout, ctx.gathered
        x, documents = layout.gather_tokens(x), gathered.documents
        before = (None,) * 3 if cache is None else cache.history
        queries, of_queries = self.query_conv(self.query(x), gathered, before[0])
        keys, of_keys = self.key_conv(self.key(x), gathered, before[1])
        values, of_values = self.value_conv(self.value(x), gathered, before[2])
        queries, keys = (
            layout.own_key_heads(_heads(a, config.key_dim), config.num_heads, config.key_heads)
            for a in (queries, keys)
        )
        values = _heads(values, config.value_dim)

        operands = self.operands(x, queries, keys, values)
        options: Any = {"real": documents.real, "implementation": self.implementation}
        if cache is None:
            shards = gathered.layout.shards
            outputs = recurrence_in_pieces(shards, *operands, reset=documents.is_first, **options)
        else:
            outputs, state = linear_recurrence(*operands, state=cache.state, **options)
            length = cache.length + documents.real.sum(1, dtype=jnp.int32)
            cache = RecurrentCache(length, state, (of_queries, of_keys, of_values))
        y = self.gated(x, outputs, values, layout).astype(x.dtype)
        return self.output.reduce(lax.collapse(y, 2), layout), None, cache

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> RecurrentCache:
        """For any number of tokens, and for the heads whose weights this device has."""
        config, convolutions = self.config, (self.query_conv, self.key_conv, self.value_conv)
        widths = [convolution.taps.shape[-1] for convolution in convolutions]
        heads = widths[2] // config.value_dim
        state = jnp.zeros((batch, heads, config.key_dim, config.value_dim), jnp.float32)
        history = (jnp.zeros((batch, config.conv_width - 1, width), dtype) for width in widths)
        return RecurrentCache(jnp.zeros(batch, jnp.int32), state, tuple(history))

    @property
    def heads(self) -> Split:
        return Split("tensor", self.config.num_heads, "num_heads")

    def per_head(self, width: int, init: Init, bias: bool = False) -> Linear:
        """A projection to `width` channels of each head."""
        splits = model_split(self.d_model), self.heads
        return Linear(self.d_model, self.config.num_heads * width, init, splits, bias=bias)


def _heads(x: Float[Array, "batch seq width"], dim: int) -> Float[Array, "batch seq heads dim"]:
    return x.reshape(*x.shape[:2], -1, dim)
