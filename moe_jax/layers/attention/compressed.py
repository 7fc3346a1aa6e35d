"""DeepSeek-V4's attention: a sliding window, beside compressed KV entries (CSA and HCA)."""

import dataclasses
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_choice, require_integers
from moe_jax.invariance import without_invariance
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.devices import by_token
from moe_jax.kernels.fp8 import Fp8
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.indexer import IndexInputs, Teacher
from moe_jax.kernels.matmuls import project_groups
from moe_jax.kernels.sparse_attention import windowed_sparse_attention
from moe_jax.kernels.tags import tag
from moe_jax.layers.attention.compressor import Compressor, CompressorCache
from moe_jax.layers.attention.indexer import Indexer, IndexerConfig, IndexerStats, judge, select
from moe_jax.layers.attention.kv_cache import extend_history
from moe_jax.layers.layer import Init, Layer, LayerConfig, model_split
from moe_jax.layers.linear import Linear, RMSNorm, inverse_rms
from moe_jax.layers.rope import Rope, Yarn
from moe_jax.sharding import Context, Layout, Split

Kind = Literal["window", "sparse", "heavy"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowAndEntries(LayerConfig):
    """What the attention of DeepSeek-V4 and that of V4.1 have in common."""

    num_heads: int = 64
    head_dim: int = 512
    rope_dim: int = 64
    query_rank: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    window: int = 128
    indexer: IndexerConfig = IndexerConfig()  # noqa: RUF009
    window_rope: Rope = Rope(10_000.0)  # noqa: RUF009
    compressed_rope: Rope = Rope(160_000.0, Yarn(16.0, 65_536))  # noqa: RUF009
    qk_norm: bool = True
    """Whether the queries' latent and the KV vector have a learned norm."""
    bias: bool = False
    """Of the projections to the queries' latent, the queries and the KV vector."""
    output_bias: bool = False

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "head_dim", "query_rank", "output_groups")
        require_integers(self, "output_rank", "window", "rope_dim")
        require(
            self.num_heads % self.output_groups == 0,
            f"output_groups ({self.output_groups}) must divide num_heads ({self.num_heads})",
        )
        require(
            self.rope_dim % 2 == 0 and self.rope_dim <= self.head_dim,
            f"rope_dim ({self.rope_dim}) must be even and at most head_dim ({self.head_dim})",
        )
        require(
            not self.num_choices or self.rope_dim <= self.indexer.head_dim,
            f"rope_dim ({self.rope_dim}) exceeds indexer.head_dim ({self.indexer.head_dim})",
        )

    @property
    def ratio(self) -> int:
        """Tokens per entry."""
        raise NotImplementedError

    @property
    def rope(self) -> Rope:
        """The one table that serves queries, keys, entries and the indexer."""
        return self.window_rope if self.kind == "window" else self.compressed_rope

    def flops(self, seen: np.ndarray) -> dict[str, float]:
        entries, scoring = seen // self.ratio * (self.kind != "window"), 0.0
        if self.num_choices:
            scoring = 2 * self.indexer.num_heads * self.indexer.head_dim * self._scored(entries)
        if self.kind != "heavy":
            entries = np.minimum(entries, self.indexer.top_k)
        keys = (np.minimum(seen, self.window) + entries).mean()
        return {"sparse_attention": 4 * self.num_heads * self.head_dim * keys, "indexer": scoring}

    def _scored(self, entries: np.ndarray) -> float:
        """How many entries the indexer scores for the mean query."""
        return entries.mean()

    def common_fields(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(WindowAndEntries)}

    def canonical(self) -> dict[str, Any]:
        settings = super().canonical()
        del settings["indexer"]["loss"], settings["indexer"]["target"]
        return settings

    def selectable(self, position: Any) -> Any:
        return (position + 1) // self.ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig(WindowAndEntries):
    """DeepSeek-V4's attention, by default at V4-Flash's sizes. Its heads share one KV vector.

    Every kind sees a window of tokens and a sink. "sparse" (CSA) adds the entries that an
    indexer picks, each pooled from overlapping groups of `sparse_ratio` tokens. "heavy" (HCA)
    adds all entries pooled from groups of `heavy_ratio`.
    """

    kind: Kind = "sparse"
    sparse_ratio: int = 4
    heavy_ratio: int = 128

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, get_args(Kind))
        require_integers(self, "sparse_ratio", "heavy_ratio")
        super().__post_init__()

    @property
    def ratio(self) -> int:
        return self.sparse_ratio if self.kind == "sparse" else self.heavy_ratio

    def build(self, d_model: int, **options: Any) -> Layer:
        return CompressedSparseAttention(d_model, self, **options)

    def variant(self, kind: Any) -> LayerConfig:
        return dataclasses.replace(self, kind=kind)

    def for_mtp(self) -> LayerConfig:
        return self.variant("window")

    @property
    def num_choices(self) -> int:
        return self.indexer.top_k if self.kind == "sparse" else 0


class Entries(NamedTuple):
    """The compressed keys that a layer reads, and how each query came by its own."""

    values: Float[Array, "batch entries d"] | None = None
    attended: Int[Array, "batch own k"] | Span | None = None
    visible: Span | None = None
    ranking: IndexInputs | None = None
    chosen: Int[Array, "batch own top_k"] | None = None
    index_keys: Float[Array, "batch entries d_index"] | None = None
    blocks: Int[Array, "batch own blocks"] | None = None
    """These two are for the indexers of later layers, in V4.1."""


class CompressedCache(NamedTuple):
    length: Int[Array, " batch"]
    capacity: Int[Array, " batch"]
    window: Float[Array, "batch window_less_one d"]
    compressor: CompressorCache | None
    indexer: CompressorCache | None


class CompressedSparseAttention(Layer):
    """DeepSeek-V4's attention over [..., seq, d_model], from a `CompressedAttentionConfig`.

    Its stats are `IndexerStats`. Setting `measure_capture` adds `captured` to them, at the cost
    of a dense pass over the entries.
    """

    lora_target, full_precision = "attention", ("compressor", "indexer")

    def create_weights(self, init: Init) -> None:
        config, d_model, rank = self.config, self.d_model, self.config.query_rank
        width, groups = config.num_heads * config.head_dim, config.output_groups
        by_group, model = Split("tensor", groups, "output_groups"), model_split(d_model)
        self.measure_capture, self.norm_eps = False, init.norm_eps
        self.fp8: Fp8 | None = None
        self.query_down = Linear(d_model, rank, init, bias=config.bias)
        self.query_up = Linear(rank, width, init, (Split("fsdp", rank), by_group), bias=config.bias)
        self.kv = Linear(d_model, config.head_dim, init, bias=config.bias)
        if config.qk_norm:
            self.query_norm, self.kv_norm = RMSNorm(rank, init), RMSNorm(config.head_dim, init)
        self.sink = init.in_float32.zeros((config.num_heads,), (by_group,), exact=True)
        self.output_down = init.matrix(
            (groups, width // groups, config.output_rank),
            (by_group, Split("fsdp", width // groups), None),
        )
        self.output_up = Linear(
            groups * config.output_rank, d_model, init, (by_group, model), bias=config.output_bias
        )
        self._create_entry_weights(init)

    def _create_entry_weights(self, init: Init) -> None:
        config, d_model = self.config, self.d_model
        if config.kind != "window":
            self.compressor = Compressor(d_model, config.head_dim, config, **init._asdict())
        if config.kind == "sparse":
            self.indexer = Indexer(d_model, config, **init._asdict())

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Any, IndexerStats, Any]:
        return self._forward(x, ctx, cache)[:3]

    def _forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, IndexerStats, Any, Any]:
        """What all heads share is computed once, for a device's own tokens, and then gathered."""
        if cache is not None:  # Windows and groups are runs of tokens, so padding moves behind.
            order = jnp.argsort(~ctx.sequences.real, axis=1, stable=True)
            x, sequences = _permute((x, ctx.sequences), order)
            ctx = ctx.replace(sequences=sequences)
        config, layout, own = self.config, ctx.layout, ctx.documents
        x = materialized(x)
        latent, kv = self.query_down(x), self.kv(x)
        if config.qk_norm:
            latent, kv = self.query_norm(latent), self.kv_norm(kv)
        kv = self._rotate(kv, own.position)
        found, *caches = self._find_entries(x, latent, ctx, cache)
        entries, attended, chosen = found.values, found.attended, found.chosen

        gathered, shards = ctx.gathered.documents, ctx.gathered.layout.shards
        if cache is None:
            window = shards.with_halo(layout.gather_tokens(kv), config.window - 1)
        else:
            added = own.real.sum(1, dtype=jnp.int32)
            window, history = extend_history(cache.window, kv, added)
            window, length = window[:, None], cache.length + added
            cache = CompressedCache(length, cache.capacity, history, *caches)
        queries = self._queries(layout.gather_tokens(latent), gathered.position)
        heads, log_mass = shards.map(
            partial(self._attend, entries),
            shards.split(queries),
            window,
            shards.split(gathered.position + gathered.real),
            jax.tree.map(lambda a: shards.split(layout.gather_tokens(a)), attended),
        )
        y = self._project_output(heads, gathered.position, layout)

        stats = IndexerStats.empty(own.real, config.indexer.loss)
        if cache is not None:
            y, chosen = _permute((y, chosen), jnp.argsort(order, axis=1))
            y = jnp.where((cache.length > cache.capacity)[:, None, None], jnp.nan, y)
        elif config.num_choices and (config.indexer.loss or self.measure_capture):
            teacher = Teacher(layout.all_heads(queries), layout.all_heads(log_mass), entries)
            judged = stats, found.ranking, teacher, attended, found.visible, config.indexer
            options = config.head_dim**-0.5, self.measure_capture, self.implementation
            stats = without_invariance(partial(judge, *judged, *options))
        return y, dataclasses.replace(lax.psum(stats, layout.axes), choices=chosen), cache, found

    def _find_entries(self, x: Array, latent: Array, ctx: Context, cache: Any) -> tuple[Any, ...]:
        """`Entries`, and the next caches of the compressor and the indexer."""
        config, where = self.config, (ctx.documents.position, ctx.documents.real)
        if config.kind == "window":
            return Entries(), None, None
        values, visible, pooling = self.compressor(x, *where, cache and cache.compressor, ctx)
        if config.kind == "heavy":
            return Entries(values, visible), pooling, None
        index, visible, indexing = self.indexer(x, latent, *where, cache and cache.indexer, ctx)
        attended, chosen = select(index, visible, config.num_choices, ctx, self.implementation)
        return Entries(values, attended, visible, index, chosen), pooling, indexing

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> CompressedCache:
        sizes = batch, capacity, dtype
        return CompressedCache(
            jnp.zeros(batch, jnp.int32),
            jnp.full(batch, capacity, jnp.int32),
            jnp.zeros((batch, self.config.window - 1, self.config.head_dim), dtype),
            self.compressor.init_cache(*sizes) if hasattr(self, "compressor") else None,
            self.indexer.compressor.init_cache(*sizes) if self.config.kind == "sparse" else None,
        )

    def _queries(self, latent: Array, position: Array) -> Array:
        queries = self.query_up(latent).reshape(*position.shape, -1, self.config.head_dim)
        # Scaled after the rotation, they pass through memory once less.
        turned = self._rotate(queries.astype(jnp.float32), position)
        scaled = by_token(lambda x, y: x * inverse_rms(y, self.norm_eps), turned, queries)
        return materialized(scaled.astype(latent.dtype))

    def _attend(
        self, entries: Array | None, queries: Array, window_kv: Array, lengths: Array, attended: Any
    ) -> tuple[Array, Array]:
        return windowed_sparse_attention(
            queries,
            window_kv,
            lengths,
            self.sink[...],
            entries,
            attended,
            window=self.config.window,
            scale=self.config.head_dim**-0.5,
            unique_indices=True,
            implementation=self.implementation,
        )

    def _rotate(self, x: Array, position: Array) -> Array:
        x, position = materialized((x, position))
        return materialized(self.config.rope.rotate_tail(x, position, self.config.rope_dim))

    def _project_output(self, heads: Array, position: Array, layout: Layout) -> Array:
        # Values carry their keys' rotation; turning back leaves only relative positions.
        heads, down = self._rotate(heads, -position), self.output_down[...].astype(heads.dtype)
        project = self.fp8.project_groups if self.fp8 else project_groups
        low_rank = project(heads.reshape(*position.shape, len(down), -1), down)
        low_rank = tag(low_rank.reshape(*position.shape, -1).astype(heads.dtype), "projections")
        return self.output_up.reduce(low_rank, layout)


def _permute(tree: Any, order: Int[Array, "batch seq"]) -> Any:
    return jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], tree)
