"""DeepSeek-V4.1's layer. With single-pass mHC, a sublayer's gates say how the next one reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax._compat import standard_promotion
from moe_jax.layers.attention.compressed import Entries
from moe_jax.layers.engram import Engram
from moe_jax.layers.layer import Init, run_layer
from moe_jax.layers.residual import HyperConnection, Streams, read_streams
from moe_jax.models.block import Block, LayerStats, for_attention, for_ffn
from moe_jax.models.config import LayerSpec
from moe_jax.sharding import Context


class Carried(NamedTuple):
    """What passes from one of these layers to the next, in place of a plain residual."""

    streams: Streams
    shares: Float[Array, "streams tokens"]
    entries: Entries

    @property
    def dtype(self) -> Any:
        return self.streams.dtype


class CarriedHead(nnx.Module):
    """The head reads as one more sublayer would."""

    def __call__(self, x: Carried, norm: Any) -> Float[Array, "batch seq d_model"]:
        return _read(x.streams, x.shares, norm)


class SinglePassConnection(HyperConnection):
    """Returns the next sublayer's shares of the streams, in place of this one's input."""

    def _read(self, streams: Streams, logits: Array, norm: Any) -> Array:
        return self._shares(logits)


class SinglePassBlock(Block):
    def create_weights(self, spec: LayerSpec, init: Init) -> None:
        super().create_weights(spec, init)
        layer = spec.engram_layer
        self.engram = None if layer is None else Engram(self.config, layer, init)

    def forward(self, x: Any, ctx: Context, cache: Any) -> tuple[Any, LayerStats, Any]:
        streams, shares, entries = x if isinstance(x, Carried) else _first(x)
        attending, recent = cache or (None, None)
        if self.engram is not None:
            streams, recent = self.engram(streams, ctx, recent)
        with jax.named_scope("attention"):
            h = _read(streams, shares, self.attention_norm)
            shares, write = self.attention_connection(streams)
            own = for_attention(ctx).replace(shared_entries=entries)
            (y, entries), indexer, chosen, attending = run_layer(self.attention, h, own, attending)
            streams = write(y.astype(h.dtype))
        with jax.named_scope("ffn"):
            h = _read(streams, shares, self.ffn_norm)
            shares, write = self.ffn_connection(streams)
            y, router, experts, _ = run_layer(self.ffn, h, for_ffn(ctx))
            streams = write(y.astype(h.dtype))
        stats = LayerStats(router, indexer, experts, chosen)
        return Carried(streams, shares, entries), stats, cache and (attending, recent)

    def init_cache(self, *sizes: Any) -> Any:
        return super().init_cache(*sizes), self.engram and self.engram.init_cache(sizes[0])

    def _connection(self, init: Init) -> Any:
        hyper: Any = self.config.hyper_connections
        return SinglePassConnection(self.config.d_model, hyper, **init._asdict())


def _first(streams: Streams) -> Carried:
    """The first sublayer reads the first stream."""
    batch, length, count, _ = streams.shape
    shares = jnp.zeros((count, batch * length), jnp.float32).at[0].set(1)
    return Carried(streams, shares, Entries())


@standard_promotion()
@jax.named_scope("hyper_connection")
def _read(streams: Streams, shares: Array, norm: Any) -> Array:
    return read_streams(streams, shares, norm).astype(streams.dtype)
