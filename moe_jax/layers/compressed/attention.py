"""The attention layer of DeepSeek-V4."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.indexer import (
    IndexInputs,
    Teacher,
    captured_mass,
    indexer_loss,
    select_entries,
)
from moe_jax.kernels.products import product
from moe_jax.kernels.sparse_attention import sparse_attention
from moe_jax.layers.basic import Linear, RMSNorm, init_matrix, layer_input, rms
from moe_jax.layers.compressed.compressor import Compressor, CompressorCache
from moe_jax.layers.compressed.config import CompressedAttentionConfig
from moe_jax.layers.compressed.history import extend_history
from moe_jax.layers.compressed.indexer import Indexer, IndexerStats


class CompressedCache(NamedTuple):
    length: Int[Array, " batch"]
    capacity: Int[Array, ""]
    window: Float[Array, "batch window_less_one d"]
    compressor: CompressorCache | None
    indexer: CompressorCache | None


class CompressedSparseAttention(nnx.Module):
    """Attends to a window of tokens, to compressed entries of the past, and to a sink.

    Args:
        dtype: of the computation and the output; None follows the input.
    """

    def __init__(
        self,
        d_model: int,
        config: CompressedAttentionConfig,
        *,
        norm_eps: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation, has_pallas=False)
        self.d_model, self.config = d_model, config
        self.dtype, self.implementation = dtype, implementation
        self.measure_capture = False
        """Whether stats include `captured`, which costs a dense pass over the entries."""

        init: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        width, groups = config.num_heads * config.head_dim, config.output_groups
        self.query_down = Linear(d_model, config.query_rank, **init)
        self.query_norm = RMSNorm(config.query_rank, eps=norm_eps, param_dtype=param_dtype)
        self.query_up = Linear(config.query_rank, width, **init)
        self.kv = Linear(d_model, config.head_dim, **init)
        self.kv_norm = RMSNorm(config.head_dim, eps=norm_eps, param_dtype=param_dtype)
        self.sink = nnx.Param(jnp.zeros(config.num_heads, jnp.float32))
        self.output_down = init_matrix(
            rngs, (groups, width // groups, config.output_rank), param_dtype
        )
        self.output_up = Linear(groups * config.output_rank, d_model, **init)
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
        x, documents = layer_input(x, segment_ids, self.d_model, self.dtype)
        y, stats, _ = self._attend(x, documents.position, documents.real, None)
        return y, stats

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> CompressedCache:
        """Room for `capacity` tokens per row."""
        kind, sizes = self.config.kind, (batch, capacity, dtype)
        return CompressedCache(
            jnp.zeros(batch, jnp.int32),
            jnp.int32(capacity),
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
        x, (real, _, _) = layer_input(x, segment_ids, self.d_model, self.dtype)
        # Windows and groups are runs of rows, so padding moves behind the real tokens.
        row, order = jnp.arange(len(x))[:, None], jnp.argsort(~real, axis=1, stable=True)
        position = cache.length[:, None] + jnp.arange(x.shape[1], dtype=jnp.int32)
        y, _, cache = self._attend(x[row, order], position, real[row, order], cache)
        y = y[row, jnp.argsort(order, axis=1)]
        return jnp.where((cache.length > cache.capacity)[:, None, None], jnp.nan, y), cache

    @jax.jit
    def _attend(
        self, x: Array, position: Array, real: Array, cache: CompressedCache | None
    ) -> tuple[Array, IndexerStats, Any]:
        config = self.config
        latent = self.query_norm(self.query_down(x))
        queries = self.query_up(latent).reshape(*real.shape, config.num_heads, config.head_dim)
        queries = self._rotate(rms(queries, self.kv_norm.eps), position).astype(x.dtype)
        window_kv = self._rotate(self.kv_norm(self.kv(x)), position)
        if cache is not None:
            added = real.sum(1, dtype=jnp.int32)
            window_kv, history = extend_history(cache.window, window_kv, added)
            cache = cache._replace(length=cache.length + added, window=history)

        entries: Any = None
        attended: Any = None
        if config.kind != "window":
            entries, attended, state = self.compressor(
                x, position, real, cache and cache.compressor
            )
            cache = cache and cache._replace(compressor=state)
        if config.kind == "sparse":
            index, visible, state = self.indexer(x, latent, position, real, cache and cache.indexer)
            cache = cache and cache._replace(indexer=state)
            attended = select_entries(
                index, visible, top_k=config.indexer.top_k, implementation=self.implementation
            )

        heads, local_log_mass = sparse_attention(
            queries,
            window_kv,
            jnp.where(real, position + 1, 0),
            self.sink[...],
            entries,
            attended,
            window=config.window,
            scale=config.head_dim**-0.5,
            implementation=self.implementation,
        )
        zero, no_tokens = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        stats = IndexerStats(zero, real.sum(dtype=jnp.int32), zero, no_tokens, config.indexer.loss)
        if config.kind == "sparse" and cache is None:
            teacher = Teacher(queries, local_log_mass, entries)
            stats = self._judge_indexer(stats, index, teacher, attended, visible)
        # Values carry their keys' rotation; turning back leaves only relative positions.
        return self._project_output(self._rotate(heads, -position)), stats, cache

    def _rotate(self, x: Array, position: Array) -> Array:
        return self.config.rope.rotate_tail(x, position, self.config.rope_dim)

    def _project_output(self, heads: Array) -> Array:
        grouped = heads.reshape(*heads.shape[:2], self.config.output_groups, -1)
        low_rank = product("bsgi,gio->bsgo", grouped, self.output_down[...].astype(heads.dtype))
        return self.output_up(low_rank.reshape(*heads.shape[:2], -1).astype(heads.dtype))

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
