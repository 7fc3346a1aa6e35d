"""DeepSeek Sparse Attention (DSA; DeepSeek-V3.2, arXiv:2512.02556).

It is MLA in which each query reads only the tokens that an indexer selected for it. A layer
without an indexer reads those of the last layer that had one.
"""

import dataclasses
from functools import partial
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_choice, require_integers
from moe_jax.invariance import is_batch_invariant, without_invariance
from moe_jax.kernels.chunks import MASKED
from moe_jax.kernels.indexer import Teacher
from moe_jax.kernels.sparse_attention import masks_keys, sparse_attention
from moe_jax.layers.attention.indexer import IndexerStats, judge, select
from moe_jax.layers.attention.kv_cache import KVCache, keys_so_far
from moe_jax.layers.attention.mla import LatentAttention, LatentAttentionConfig
from moe_jax.layers.attention.token_indexer import TokenIndexer, TokenIndexerConfig
from moe_jax.layers.layer import Init, Layer, LayerConfig, model_split
from moe_jax.layers.linear import Linear
from moe_jax.sharding import Context, Split

Kind = Literal["sparse_latent", "sparse_latent_shared"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseLatentAttentionConfig(LatentAttentionConfig):
    """DSA: MLA over the `indexer.top_k` tokens that an indexer selects for each query.

    A layer of kind "sparse_latent_shared" has no indexer, and takes an earlier layer's selection.
    """

    kind: Kind = "sparse_latent"  # type: ignore[assignment]
    query_rank: int = 1536
    indexer: TokenIndexerConfig = TokenIndexerConfig()  # noqa: RUF009 (frozen)
    sink: bool = False
    """Whether each head has a learned logit whose value is zero."""
    output_gate: bool = False
    """Whether a sigmoid of the layer's input scales the heads' outputs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("kind", self.kind, get_args(Kind))
        require_integers(self, "query_rank")
        require(
            self.rope_dim <= self.indexer.head_dim,
            f"rope_dim ({self.rope_dim}) exceeds indexer.head_dim ({self.indexer.head_dim})",
        )

    def build(self, d_model: int, **options: Any) -> Layer:
        return SparseLatentAttention(d_model, self, **options)

    def variant(self, kind: Any) -> LayerConfig:
        return dataclasses.replace(self, kind=kind)

    def for_mtp(self) -> LayerConfig:
        return self.variant("sparse_latent")

    def flops(self, seen: np.ndarray) -> dict[str, float]:
        """Of the cheaper form: each head's own keys under a mask, or the gathered latents."""
        indexer, dense = self.indexer, super().flops(seen)["dense_attention"]
        per_key = 2 * self.num_heads * (2 * self.kv_rank + self.rope_dim)
        gathered = per_key * np.minimum(seen, indexer.top_k).mean()
        scoring = 2 * indexer.num_heads * indexer.head_dim * (seen // indexer.pool).mean()
        if seen.max() <= indexer.top_k:
            return {"dense_attention": dense}
        return {"sparse_attention": min(dense, gathered), "indexer": scoring * self.has_indexer}

    def canonical(self) -> dict[str, Any]:
        settings = super().canonical()
        del settings["indexer"]["loss"], settings["indexer"]["target"]
        return settings

    @property
    def has_indexer(self) -> bool:
        return self.kind == "sparse_latent"

    @property
    def reuses_choices(self) -> bool:
        return not self.has_indexer

    @property
    def num_choices(self) -> int:
        return self.indexer.top_k // self.indexer.pool * self.has_indexer

    def selectable(self, position: Any) -> Any:
        return (position + 1) // self.indexer.pool


class SparseLatentAttention(LatentAttention):
    """DSA over [..., seq, d_model], from a `SparseLatentAttentionConfig`.

    Its stats are `IndexerStats`, or None without an indexer. Setting `measure_capture` adds
    `captured` to them, at the cost of a dense pass over the keys.
    """

    full_precision = ("indexer",)

    def create_weights(self, init: Init) -> None:
        super().create_weights(init)
        config, heads = self.config, Split("tensor", self.config.num_heads, "num_heads")
        self.measure_capture = False
        if config.has_indexer:
            self.indexer = TokenIndexer(self.d_model, config, init)
        if config.sink:
            self.sink = init.in_float32.zeros((config.num_heads,), (heads,), exact=True)
        if config.output_gate:
            width, splits = config.num_heads * config.value_dim, (model_split(self.d_model), heads)
            self.gate = Linear(self.d_model, width, init, splits)

    def forward(self, x: Array, ctx: Context, cache: KVCache | None) -> tuple[Array, Any, Any]:
        """A device selects for its own tokens, and attends with its heads for the gathered ones."""
        config, layout, query_latent = self.config, ctx.layout, self._query_latent(x)
        queries = self._queries(layout.gather_tokens(query_latent), ctx.gathered.documents.position)
        own_latents = self._latents(x, ctx.documents.position)
        (latents,), _, next_cache = keys_so_far(ctx, _part(cache, slice(1)), own_latents)

        choices: Any = ctx.earlier_choices
        stats = None
        if config.has_indexer:
            index, visible, indexed = self.indexer(x, query_latent, ctx, _part(cache, slice(1, 3)))
            _, choices = select(index, visible, config.num_choices, ctx, self.implementation)
            stats = IndexerStats.empty(ctx.documents.real, config.indexer.loss)
            if next_cache is not None:
                next_cache = next_cache._replace(arrays=next_cache.arrays + indexed)
            elif config.indexer.loss or self.measure_capture:
                found = stats, index, choices, queries, latents, ctx
                stats = without_invariance(partial(self._judge, *found))
            stats = dataclasses.replace(lax.psum(stats, layout.axes), choices=choices)
        require(
            choices is not None,
            'a layer of kind "sparse_latent_shared" runs only in a Decoder, after one that selects',
        )

        heads = lax.collapse(self._heads(queries, latents, choices, ctx, cache is not None), 2)
        if config.output_gate:
            gate = self.gate.in_float32(layout.gather_tokens(x))
            heads = (heads * lax.logistic(gate)).astype(x.dtype)
        y = self.output.reduce(heads, layout)
        if next_cache is not None:
            y = jnp.where((next_cache.length > latents.shape[1])[:, None, None], jnp.nan, y)
        return y, stats, next_cache

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        """The latents, and then the indexer's arrays."""
        cache = super().init_cache(batch, capacity, dtype)
        if not self.config.has_indexer:
            return cache
        return cache._replace(arrays=cache.arrays + self.indexer.init_cache(batch, capacity, dtype))

    def _heads(
        self, queries: Array, latents: Array, choices: Array, ctx: Context, is_decoding: bool
    ) -> Float[Array, "batch seq heads value_dim"]:
        """By the cheapest of three forms, which differ only in rounding."""
        indexer, num_keys = self.config.indexer, latents.shape[1]
        may_expand = not (is_decoding or is_batch_invariant())
        selects_all = num_keys <= indexer.top_k and ctx.replay is None and not ctx.layout.invariant
        if may_expand and selects_all:
            return self._attend_to_all(queries, latents, ctx, None, self._sink())

        choices, documents = ctx.layout.gather_tokens(choices), ctx.gathered.documents
        attend: Any = partial(
            sparse_attention,
            indices=jnp.concatenate(
                [indexer.tokens_of(choices, documents), indexer.unpooled_tokens(documents)], -1
            ),
            scale=self.config.logit_scale,
            sink=self._sink(),
            unique_indices=True,
            implementation=self.implementation,
        )
        if may_expand and masks_keys(
            num_keys, indexer.top_k, queries.shape[2], self.implementation
        ):
            return attend(queries, *self._expand(latents))
        return self._values_of(attend(self._absorb(queries), latents, None))

    def _judge(
        self,
        stats: IndexerStats,
        index: Any,
        choices: Int[Array, "batch own k"],
        queries: Array,
        latents: Array,
        ctx: Context,
    ) -> IndexerStats:
        config, layout, sink = self.config, ctx.layout, self._sink()
        sinks = jnp.zeros_like(queries[..., 0], jnp.float32) + (MASKED if sink is None else sink)
        teacher = Teacher(layout.all_heads(self._absorb(queries)), layout.all_heads(sinks), latents)
        index, visible = self.indexer.by_token(index, ctx)
        selected = config.indexer.tokens_of(choices, ctx.documents)
        options = config.indexer, config.logit_scale, self.measure_capture, self.implementation
        return judge(stats, index, teacher, selected, visible, *options)

    def _sink(self) -> Array | None:
        return self.sink[...] if self.config.sink else None


def _part(cache: KVCache | None, arrays: slice) -> KVCache | None:
    return None if cache is None else cache._replace(arrays=cache.arrays[arrays])
