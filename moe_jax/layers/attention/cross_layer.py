"""DeepSeek-V4.1's attention (CSA2): later layers reuse an earlier one's entries and selection."""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from moe_jax.errors import InputError, require, require_choice, require_integers
from moe_jax.kernels.indexer.candidates import select_blocks, select_in_blocks
from moe_jax.layers.attention.compressed import CompressedSparseAttention, Entries, WindowAndEntries
from moe_jax.layers.attention.compressor import Compressor, pool
from moe_jax.layers.attention.indexer import IndexerStats, IndexQueries, select
from moe_jax.layers.layer import Init, Layer, LayerConfig
from moe_jax.layers.linear import Linear, RMSNorm
from moe_jax.manual_axes import vary_like
from moe_jax.sharding import Context


@dataclasses.dataclass(frozen=True, kw_only=True)
class CandidateConfig:
    """The indexer of `layer` keeps `blocks` blocks of `size` entries, for later ones to pick in."""

    layer: int
    blocks: int = 2048
    size: int = 8

    def __post_init__(self) -> None:
        require_integers(self, "layer", at_least=0)
        require_integers(self, "blocks", "size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossLayerAttentionConfig(WindowAndEntries):
    """The attention of all layers of a DeepSeek-V4.1 `Decoder`, on [batch, seq, d_model].

    Its sizes are those of `CompressedAttentionConfig`. Each layer sees a window of its own tokens,
    and the latest selection among the latest entries.
    """

    kind: Literal["cross_layer"] = "cross_layer"
    ratios: tuple[int, ...]
    """Each layer's tokens per entry. With 0 it sees only its window."""
    kv_layers: tuple[int, ...] = ()
    """The layers that compress tokens into entries, and into the indexers' keys."""
    index_layers: tuple[int, ...] = ()
    """The layers that select: all `kv_layers`, and any others."""
    candidates: CandidateConfig | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, ("cross_layer",))
        for name in ("ratios", "kv_layers", "index_layers"):
            object.__setattr__(self, name, values := tuple(getattr(self, name)))
            require(
                all(type(x) is int and x >= 0 for x in values),
                f"{name} must be integers of at least 0, got {values}",
            )
        super().__post_init__()
        compressing = [layer for layer, ratio in enumerate(self.ratios) if ratio]
        require(
            set(self.kv_layers) <= set(self.index_layers) <= set(compressing),
            f"kv_layers {self.kv_layers} must be among index_layers {self.index_layers}, "
            "and those must have a ratio above 0",
        )
        for layer in compressing:
            require(
                self._latest_ratio(layer) == self.ratios[layer],
                f"layer {layer} reads entries of ratio {self.ratios[layer]}, so it or the last of "
                f"kv_layers {self.kv_layers} before it must make such entries",
            )
        if candidates := self.candidates:
            require_choice("candidates.layer", candidates.layer, self.index_layers)
            require(
                len({self.ratios[x] for x in self.index_layers if x >= candidates.layer}) == 1,
                f"the index_layers from candidates.layer ({candidates.layer}) on need one ratio",
            )
            require(  # The latest block may hold a single entry.
                (candidates.blocks - 1) * candidates.size + 1 >= self.indexer.top_k,
                f"{candidates.blocks} candidate blocks of {candidates.size} may hold fewer entries "
                f"than indexer.top_k ({self.indexer.top_k}): keep more blocks",
            )

    def build(self, d_model: int, **options: Any) -> Layer:
        raise InputError("cross_layer attention spans layers: build a Decoder with it")

    def at_layer(self, layer: int) -> LayerConfig:
        selects = layer in self.index_layers
        source = self.candidates.layer if self.candidates else None
        has_candidates = source is not None and source < layer
        return _OneLayer(
            **self.common_fields(),
            kind="cross_layer" if self.ratios[layer] else "window",
            tokens_per_entry=self.ratios[layer] or 1,
            compresses=layer in self.kv_layers,
            selects=selects,
            candidates=self.candidates if layer == source or (selects and has_candidates) else None,
            keeps_blocks=layer == source,
            receives=(self._latest_ratio(layer - 1), has_candidates) if layer else None,
        )

    def _latest_ratio(self, layer: int) -> int:
        sources = [source for source in self.kv_layers if source <= layer]
        return self.ratios[max(sources)] if sources else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneLayer(WindowAndEntries):
    kind: str
    tokens_per_entry: int
    compresses: bool
    selects: bool
    candidates: CandidateConfig | None
    keeps_blocks: bool
    receives: tuple[int, bool] | None
    """Decides the shapes that earlier layers hand on, so that only layers alike in them scan."""

    @property
    def ratio(self) -> int:
        return self.tokens_per_entry

    @property
    def num_choices(self) -> int:
        return self.indexer.top_k if self.selects else 0

    def build(self, d_model: int, **options: Any) -> Layer:
        return CrossLayerAttention(d_model, self, **options)

    def _scored(self, entries: np.ndarray) -> float:
        if self.candidates and not self.keeps_blocks:
            entries = np.minimum(entries, self.candidates.blocks * self.candidates.size)
        return entries.mean()


class CrossLayerAttention(CompressedSparseAttention):
    """Reads `ctx.shared_entries`. Its output is a pair: `y`, and those for the next layer."""

    def _create_entry_weights(self, init: Init) -> None:
        config = self.config
        if config.compresses:
            self.compressor = KeyedCompressor(
                self.d_model, config.head_dim, config, **init._asdict()
            )
        if config.selects:
            self.indexer = IndexQueries(self.d_model, config, **init._asdict())  # type: ignore[assignment]

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Any, IndexerStats, Any]:
        require(ctx.shared_entries, "cross_layer attention runs only inside its Decoder")
        y, stats, cache, found = self._forward(x, ctx, cache)
        shared = ctx.shared_entries if self.config.kind == "window" else found
        return (y, vary_like(shared._replace(ranking=None, chosen=None), x)), stats, cache

    def _find_entries(self, x: Array, latent: Array, ctx: Context, cache: Any) -> tuple[Any, ...]:
        config, own, pooling = self.config, ctx.documents, None
        found = Entries() if config.kind == "window" else ctx.shared_entries
        if config.compresses:
            where = own.position, own.real
            both, visible, pooling = self.compressor(x, *where, cache and cache.compressor, ctx)
            values, index_keys = jnp.split(both, [config.head_dim], axis=2)
            found = found._replace(values=values, visible=visible, index_keys=index_keys)
        if config.selects:
            index = self.indexer.for_keys(found.index_keys, x, latent, own.position)
            found = self._select(found._replace(ranking=index), ctx)
        return found, pooling, None

    def _select(self, found: Any, ctx: Context) -> Entries:
        config, candidates, choose = self.config, self.config.candidates, None
        # While all blocks would be kept, one level gives the same choices, but for the last bits.
        most = candidates.blocks * candidates.size if candidates and not ctx.layout.invariant else 0
        if candidates and found.values.shape[1] > most:
            if config.keeps_blocks:
                sizes = {"count": candidates.blocks, "size": candidates.size}
                found = found._replace(blocks=select_blocks(found.ranking, found.visible, **sizes))
            else:
                choose = partial(select_in_blocks, blocks=found.blocks, size=candidates.size)
        attended, chosen = select(
            found.ranking, found.visible, config.num_choices, ctx, self.implementation, choose
        )
        return found._replace(attended=attended, chosen=chosen)

    def _queries(self, latent: Array, position: Array) -> Array:
        """Unlike V4's, the heads have no norm."""
        queries = self.query_up(latent).reshape(*position.shape, -1, self.config.head_dim)
        return self._rotate(queries, position)


class KeyedCompressor(Compressor):
    """Each entry is followed by its key for the indexers, which is a projection of it."""

    def _create_other_weights(self, d_model: int, init: Init) -> None:
        if self.config.ratio > 1:
            self.gate = Linear(d_model, self.width, init)
        self.index_key = Linear(self.width, self.config.indexer.head_dim, init)
        self.index_norm = RMSNorm(self.config.indexer.head_dim, init)

    @property
    def entry_width(self) -> int:
        return self.width + self.config.indexer.head_dim

    def _project(self, x: Array) -> Array:
        if self.config.ratio > 1:
            return super()._project(x)
        return jnp.tile(self.value.in_float32(x), 2)  # A group of one needs no gate of its own.

    def _entries(self, values: Array, gates: Array, first_position: Array) -> Array:
        pooled = self.norm(pool(gates, values))
        keys = self.index_norm(self.index_key(lax.stop_gradient(pooled)))
        rotate, width = self.config.rope.rotate_tail, self.config.rope_dim
        return jnp.concatenate([rotate(x, first_position, width) for x in (pooled, keys)], axis=2)
