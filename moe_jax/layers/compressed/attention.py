"""The attention layer of DeepSeek-V4."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.invariance import without_invariance
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation, pad_axis
from moe_jax.kernels.indexer import (
    IndexInputs,
    Teacher,
    captured_mass,
    indexer_loss,
    select_entries,
)
from moe_jax.kernels.products import project_groups
from moe_jax.kernels.sparse_attention import windowed_sparse_attention
from moe_jax.kernels.tags import tag
from moe_jax.layers.basic import (
    Linear,
    RMSNorm,
    init_matrix,
    init_sink,
    inverse_rms,
    layer_input,
    model_cut,
)
from moe_jax.layers.calling import call_layer, decode_layer
from moe_jax.layers.compressed.compressor import Compressor, CompressorCache
from moe_jax.layers.compressed.config import CompressedAttentionConfig
from moe_jax.layers.compressed.history import extend_history
from moe_jax.layers.compressed.indexer import Indexer, IndexerStats
from moe_jax.sharding import Axes, Cut, Layout, Shard, ShardedModule


class CompressedCache(NamedTuple):
    length: Int[Array, " batch"]
    capacity: Int[Array, " batch"]
    window: Float[Array, "batch window_less_one d"]
    compressor: CompressorCache | None
    indexer: CompressorCache | None


class CompressedSparseAttention(ShardedModule):
    """Attends to a window of tokens, to compressed entries of the past, and to a sink.

    Args:
        dtype: of the computation and the output; None follows the input.
        axes: the roles of the mesh's axes, if it is not from `make_mesh`.
    """

    def __init__(
        self,
        d_model: int,
        config: CompressedAttentionConfig,
        *,
        norm_eps: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.d_model, self.config, self.axes = d_model, config, axes
        self.dtype, self.implementation = dtype, implementation
        self.measure_capture = False
        """Whether stats include `captured`, which costs a dense pass over the entries."""

        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}
        width, groups = config.num_heads * config.head_dim, config.output_groups
        by_group, model = Cut("tensor", groups, "output_groups"), model_cut(d_model)
        self.query_down = Linear(d_model, config.query_rank, **init)
        self.query_norm = RMSNorm(config.query_rank, eps=norm_eps, param_dtype=param_dtype)
        self.query_up = Linear(
            config.query_rank, width, (Cut("fsdp", config.query_rank), by_group), **init
        )
        self.kv = Linear(d_model, config.head_dim, **init)
        self.kv_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)
        self.sink = init_sink(config.num_heads, by_group, axes)
        self.output_down = init_matrix(
            (groups, width // groups, config.output_rank),
            (by_group, Cut("fsdp", width // groups), None),
            **init,
        )
        self.output_up = Linear(groups * config.output_rank, d_model, (by_group, model), **init)
        if config.kind != "window":
            self.compressor = Compressor(
                d_model, config.head_dim, config, norm_eps=norm_eps, **init
            )
        if config.kind == "sparse":
            self.indexer = Indexer(d_model, config, norm_eps=norm_eps, **init)

    def __call__(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], IndexerStats]:
        """Returns the output, which is zero on padding, and the indexer's stats."""
        x, layout = layer_input(x, self.d_model, self.dtype), Layout.of(self.axes)
        return call_layer(CompressedSparseAttention.on_shard, self, layout, x, segment_ids)

    def on_shard(
        self, x: Array, shard: Shard, replay: Array | None = None
    ) -> tuple[Array, IndexerStats, Array | None]:
        """The output, the stats, and the indexer's choices as `replay` takes them.

        What all heads share is computed once, for a device's own tokens, and then gathered.
        """
        config, layout, own = self.config, shard.layout, shard.documents
        x = own.zero_padding(x)
        latent, kv = self._latent_and_kv(x, own.position)
        entries: Any = None
        attended: Any = None
        chosen = None
        if config.kind != "window":
            entries, attended = self.compressor.on_shard(x, shard)
        if config.kind == "sparse":
            index, visible = self.indexer.on_shard(x, latent, shard)
            attended, chosen = self._select(index, visible, replay)

        gathered, pieces = shard.gathered_documents, layout.context_pieces
        queries = self._queries(layout.gather_tokens(latent), gathered.position)
        heads, local_log_mass = pieces.map(
            partial(self._attend, entries),
            pieces.split(queries),
            pieces.with_halo(layout.gather_tokens(kv), config.window - 1),
            pieces.split(gathered.position + gathered.real),
            jax.tree.map(lambda a: pieces.split(layout.gather_tokens(a)), attended),
        )

        zero, tokens = jnp.zeros((), jnp.float32), own.real.sum(dtype=jnp.int32)
        stats = IndexerStats(zero, tokens, zero, jnp.zeros_like(tokens), config.indexer.loss)
        if config.kind == "sparse" and (config.indexer.loss or self.measure_capture):
            teacher = Teacher(layout.all_heads(queries), layout.all_heads(local_log_mass), entries)
            stats = without_invariance(
                partial(self._judge_indexer, stats, index, teacher, attended, visible)
            )
        y = self._project_output(heads, gathered.position, layout)
        return y, lax.psum(stats, layout.axes), chosen

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> CompressedCache:
        """Room for `capacity` tokens per row."""
        kind, sizes = self.config.kind, (batch, capacity, dtype)
        return CompressedCache(
            jnp.zeros(batch, jnp.int32),
            jnp.full(batch, capacity, jnp.int32),
            jnp.zeros((batch, self.config.window - 1, self.config.head_dim), dtype),
            self.compressor.init_cache(*sizes) if kind != "window" else None,
            self.indexer.compressor.init_cache(*sizes) if kind == "sparse" else None,
        )

    def decode(
        self,
        x: Float[ArrayLike, "batch seq d_model"],
        cache: CompressedCache,
        segment_ids: Int[Array, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq d_model"], CompressedCache]:
        """Continues each row's document. A row that overruns the cache gives NaN."""
        return decode_layer(self, layer_input(x, self.d_model, self.dtype), cache, segment_ids)

    def decode_on_shard(
        self, x: Array, shard: Shard, cache: CompressedCache
    ) -> tuple[Array, CompressedCache, Array | None]:
        # Windows and groups are runs of rows, so padding moves behind the real tokens.
        row, order = jnp.arange(len(x))[:, None], jnp.argsort(~shard.rows.real, axis=1, stable=True)
        x, real = shard.rows.zero_padding(x)[row, order], shard.rows.real[row, order]
        position = cache.length[:, None] + jnp.arange(x.shape[1], dtype=jnp.int32)
        latent, kv = self._latent_and_kv(x, position)
        added = real.sum(1, dtype=jnp.int32)
        window_kv, history = extend_history(cache.window, kv, added)
        cache = cache._replace(length=cache.length + added, window=history)

        entries: Any = None
        attended: Any = None
        chosen = None
        if self.config.kind != "window":
            entries, attended, state = self.compressor(x, position, real, cache.compressor)
            cache = cache._replace(compressor=state)
        if self.config.kind == "sparse":
            index, visible, state = self.indexer(x, latent, position, real, cache.indexer)
            cache, (attended, chosen) = cache._replace(indexer=state), self._select(index, visible)

        queries, lengths = self._queries(latent, position), jnp.where(real, position + 1, 0)
        heads, _ = self._attend(entries, queries, window_kv, lengths, attended)
        y, back = self._project_output(heads, position, shard.layout), jnp.argsort(order, axis=1)
        y, chosen = jax.tree.map(lambda a: a[row, back], (y, chosen))
        return jnp.where((cache.length > cache.capacity)[:, None, None], jnp.nan, y), cache, chosen

    def _latent_and_kv(self, x: Array, position: Array) -> tuple[Array, Array]:
        return self.query_norm(self.query_down(x)), self._rotate(self.kv_norm(self.kv(x)), position)

    def _queries(self, latent: Array, position: Array) -> Array:
        queries = self.query_up(latent).reshape(*position.shape, -1, self.config.head_dim)
        # Scaled after the rotation, they pass through memory once less.
        turned = self._rotate(queries.astype(jnp.float32), position)
        return (turned * inverse_rms(queries, self.kv_norm.eps)).astype(latent.dtype)

    def _select(
        self, index: IndexInputs, visible: Span, replay: Array | None = None
    ) -> tuple[Array, Array]:
        """Each token's entries: counted in its row, and counted in its document."""
        top_k, first = self.config.indexer.top_k, visible.first[..., None]

        def select() -> Array:
            return select_entries(index, visible, top_k=top_k, implementation=self.implementation)

        if replay is None or not index.keys.shape[1]:
            selected = select()
        else:
            sees_any = (visible.first < visible.stop)[..., None]
            given = jnp.where((replay >= 0) & sees_any, first + replay, -1)
            is_gap = sees_any & (given < 0).all(-1, keepdims=True)
            selected = lax.cond(
                is_gap.any(),
                lambda: jnp.where(is_gap, pad_axis(select(), 2, top_k, -1), given),
                lambda: given,
            )
        return selected, pad_axis(jnp.where(selected >= 0, selected - first, -1), 2, top_k, -1)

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
        return self.config.rope.rotate_tail(x, position, self.config.rope_dim)

    def _project_output(self, heads: Array, position: Array, layout: Layout) -> Array:
        # Values carry their keys' rotation; turning back leaves only relative positions.
        heads, down = self._rotate(heads, -position), self.output_down[...].astype(heads.dtype)
        low_rank = project_groups(heads.reshape(*position.shape, len(down), -1), down)
        low_rank = tag(low_rank.reshape(*position.shape, -1).astype(heads.dtype), "projections")
        return self.output_up.reduce(low_rank, layout)

    @jax.named_scope("indexer")
    def _judge_indexer(
        self,
        stats: IndexerStats,
        index: IndexInputs,
        teacher: Teacher,
        selected: Array,
        visible: Span,
    ) -> IndexerStats:
        config, scale = self.config.indexer, self.config.head_dim**-0.5
        if config.loss:
            kl_sum = indexer_loss(
                index,
                teacher,
                selected,
                visible,
                target=config.target,
                scale=scale,
                implementation=self.implementation,
            )
            stats = dataclasses.replace(stats, kl_sum=kl_sum)
        if self.measure_capture:
            choosing = visible.stop - visible.first > config.top_k
            captured = captured_mass(teacher, selected, visible, scale=scale).sum(where=choosing)
            stats = dataclasses.replace(
                stats, captured_sum=captured, choosing_tokens=choosing.sum(dtype=jnp.int32)
            )
        return stats
