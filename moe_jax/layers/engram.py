"""Engram: a table of hashed n-grams, whose rows are gated into each residual stream."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require, require_integers
from moe_jax.layers.attention.kv_cache import extend_history
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import Linear, inverse_rms
from moe_jax.layers.residual import Streams
from moe_jax.manual_axes import vary
from moe_jax.sharding import Context, Layout, ShardedModule, Split
from moe_jax.sharding.params import lookup_axes

LARGEST = 2**24
"""Below this, a number times a byte fits in 32 bits."""
_DRAW_ROWS = jax.nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngramConfig:
    """A [rows, head_dim] table before each of `layers`, for n-grams of 2 to `max_ngram` tokens.

    Each length has `num_heads` hashes, into ranges of distinct prime sizes from `buckets` up.
    """

    layers: tuple[int, ...]
    buckets: int = 16_000_000
    max_ngram: int = 4
    num_heads: int = 8
    head_dim: int = 256
    pad_token: int = 2
    """Stands for the tokens before a document."""
    token_classes: int | None = None
    """Tokens of one class hash alike. None is a class for each token."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        require_integers(self, "buckets", "num_heads", "head_dim")
        require_integers(self, "max_ngram", at_least=2)
        require_integers(self, "pad_token", at_least=0)
        if self.token_classes is not None:
            require_integers(self, "token_classes")
        require(
            self.layers and len(set(self.layers)) == len(self.layers),
            f"layers must name at least one layer, and none twice; got {self.layers}",
        )
        require(
            self.buckets < LARGEST
            and self.buckets * self.hashes < 2**31
            and max(last := self.primes(self.layers[-1])) < LARGEST
            and sum(last) < 2**31,
            f"buckets ({self.buckets}) is too many: a range must stay under 2**24 rows, "
            "and a table under 2**31",
        )

    def within(self, num_layers: int, vocab_size: int) -> "EngramConfig":
        """Checked against its model, and with one spelling for a class per token."""
        require(
            all(0 <= layer < num_layers for layer in self.layers),
            f"engram.layers {self.layers} must lie in [0, {num_layers})",
        )
        require(
            max(self.pad_token + 1, self.token_classes or 0) <= vocab_size <= LARGEST,
            f"vocab_size ({vocab_size}) must cover engram.pad_token and engram.token_classes, "
            "and be at most 2**24",
        )
        is_plain = self.token_classes == vocab_size
        return dataclasses.replace(self, token_classes=None) if is_plain else self

    @property
    def hashes(self) -> int:
        return (self.max_ngram - 1) * self.num_heads

    def primes(self, layer: int) -> tuple[int, ...]:
        """The rows of each hash's range in that layer's table."""
        return _primes(self.buckets, (self.layers.index(layer) + 1) * self.hashes)[-self.hashes :]


@functools.cache
def _primes(start: int, count: int) -> tuple[int, ...]:
    numbers = itertools.count(max(start, 2))
    primes = (n for n in numbers if (n % np.arange(2, math.isqrt(n) + 1)).all())
    return tuple(itertools.islice(primes, count))


def hash_multipliers(layer: int, count: int, classes: int) -> Int[np.ndarray, " count"]:
    """DeepSeek's: odd, drawn from this seed, and such that no product exceeds 63 bits."""
    bound = np.iinfo(np.int64).max // classes // 2
    return 2 * np.random.default_rng(10007 * layer).integers(0, bound, count, np.int64) + 1


def hash_ngrams(
    recent: Int[Array, "*tokens n"], multipliers: np.ndarray, primes: tuple[int, ...]
) -> Int[Array, "*tokens hashes"]:
    """The table's rows, given each token's class and those before it, the latest first.

    An n-gram's hash is the XOR of its 64-bit products, modulo a prime. They are computed a byte
    at a time, as JAX has only 32 bits by default.
    """
    recent, carry, digits = recent.astype(jnp.uint32), jnp.uint32(0), []
    for place in range(8):
        carry += recent * (multipliers >> 8 * place & 255).astype(np.uint32)
        running = list(itertools.accumulate(jnp.unstack(carry & 255, axis=-1), jnp.bitwise_xor))
        digits.append(jnp.stack(running[1:], axis=-1)[..., None])
        carry >>= 8
    moduli = np.array(primes, np.uint32).reshape(len(multipliers) - 1, -1)
    rest = functools.reduce(lambda rest, x: (rest << 8 | x) % moduli, digits[::-1])
    starts = np.cumsum((0, *primes[:-1]), dtype=np.int32)
    return lax.collapse(rest, rest.ndim - 2).astype(jnp.int32) + starts


class TokenMap(nnx.Variable):
    """Each token's class. A checkpoint's tokenizer decides it, and it is not trained."""


class Engram(ShardedModule):
    """Adds to [batch, own, streams, d_model] what the table holds on each token's n-grams."""

    def __init__(self, model: Any, layer: int, init: Init) -> None:
        config, d_model, streams = model.engram, model.d_model, model.hyper_connections.streams
        self.config, self.layer, self.eps = config, layer, init.norm_eps
        self.classes = config.token_classes or model.vocab_size
        self.token_map = TokenMap(jnp.arange(model.vocab_size, dtype=jnp.int32) % self.classes)
        self.table = init._replace(kernel_init=_DRAW_ROWS).matrix(
            (sum(config.primes(layer)), config.head_dim), (None, Split("lookup", config.head_dim))
        )
        self.keys_and_value = Linear(config.hashes * config.head_dim, (streams + 1) * d_model, init)
        self.query_gain = nnx.Param(jnp.ones((streams, d_model), init.param_dtype))
        self.key_gain = nnx.Param(jnp.ones((streams, d_model), init.param_dtype))

    @standard_promotion()
    @jax.named_scope("engram")
    def __call__(self, streams: Streams, ctx: Context, cache: Any) -> tuple[Streams, Any]:
        recent, cache = self._recent(ctx, cache)
        multipliers = hash_multipliers(self.layer, self.config.max_ngram, self.classes)
        rows = hash_ngrams(recent, multipliers, self.config.primes(self.layer))
        found = self.keys_and_value(self._look_up(rows, ctx.layout, streams.dtype))
        found = found.reshape(*streams.shape[:2], -1, streams.shape[3]).astype(jnp.float32)
        keys, value = jnp.split(found, [streams.shape[2]], axis=2)

        gain = self.query_gain[...].astype(jnp.float32) * self.key_gain[...]
        match = (streams * gain * keys).sum(-1, keepdims=True) * streams.shape[3] ** -0.5
        match *= inverse_rms(streams, self.eps) * inverse_rms(keys, self.eps)
        root = jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6))
        gate = jax.nn.sigmoid(jnp.where(match < 0, -root, root))
        return (streams + gate * value).astype(streams.dtype), cache

    def init_cache(self, batch: int) -> Int[Array, "batch max_ngram_less_one"]:
        """The last tokens."""
        return jnp.full((batch, self.config.max_ngram - 1), self.config.pad_token, jnp.int32)

    def _recent(self, ctx: Context, cache: Any) -> tuple[Int[Array, "batch own max_ngram"], Any]:
        ids: Any = ctx.token_ids
        own, back = ctx.documents, jnp.arange(self.config.max_ngram)
        if cache is None:
            place, is_inside = own.index, back <= own.position[..., None]
        else:  # Padding moves behind the real tokens, which follow the cache's.
            place, is_inside = cache.shape[1] + own.real_before, own.real[..., None]
            ids = jnp.take_along_axis(ids, jnp.argsort(~own.real, axis=1, stable=True), axis=1)
            ids, cache = extend_history(cache, ids, own.real.sum(1))
        recent = ids[jnp.arange(len(ids))[:, None, None], place[..., None] - back]
        return self.token_map[...][jnp.where(is_inside, recent, self.config.pad_token)], cache

    def _look_up(self, rows: Array, layout: Layout, dtype: Any) -> Float[Array, "batch own width"]:
        """The table stays where it is. A device reads its columns for all, so no load is skewed."""
        if not (axes := lookup_axes(self.config.head_dim, layout)):
            return lax.collapse(self.table[...][rows].astype(dtype), 2)
        parts = self.table[...][lax.all_gather(vary(rows, axes), axes, tiled=True)].astype(dtype)
        return lax.collapse(lax.all_to_all(parts, axes, 0, 3, tiled=True), 2)
