"""The one decoder that every family shares."""

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.documents import zero_padded_ids
from moe_jax.errors import require, require_ids
from moe_jax.invariance import stage
from moe_jax.kernels.common import Implementation, check_implementation, pad_axis
from moe_jax.layers.adapter import RowAdapter
from moe_jax.layers.basic import model_cut
from moe_jax.layers.moe import MoE
from moe_jax.models.block import Block, LayerStats, Tokens
from moe_jax.models.config import ModelConfig
from moe_jax.models.mtp import MultiTokenPredictor, Readout
from moe_jax.models.remat import Remat
from moe_jax.models.replay import check_replay, is_faulty
from moe_jax.models.selections import Selections
from moe_jax.models.stack import Stack
from moe_jax.models.stats import ModelStats
from moe_jax.routing import require_per_token, row_keys
from moe_jax.sharding import (
    Axes,
    Cut,
    Layout,
    Results,
    Shard,
    ShardedModule,
    gather_weights,
    new_weight,
    place,
    run_sharded,
)
from moe_jax.sharding.vocabulary import Vocabulary


class Decoder(ShardedModule):
    """A causal language model.

    Args:
        dtype: of the computation. Logits, norms and routing use float32 regardless.
        axes: the roles of the mesh's axes, if it is not from `make_mesh`.
        remat: what each layer keeps for the backward pass: a policy's name, or a `jax.checkpoint`
            policy over its tags. True keeps its input and its choices, and False everything.
        batch_invariant: give each token the same bits in any batch, in decoding and in training.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        remat: Remat = True,
        batch_invariant: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.config, self.dtype, self.axes = config, jnp.dtype(dtype), axes
        self.implementation, self.batch_invariant = implementation, batch_invariant
        if batch_invariant:
            self.layout()
        self.origin: Any = None
        """What `load_pretrained` found beside the weights, for `save_pretrained`."""
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes}

        def table() -> nnx.Param:
            shape = config.vocab_size, config.d_model
            cuts = Cut("tensor", config.vocab_size), model_cut(config.d_model)
            return new_weight(rngs.params(), shape, config.d_model**-0.5, cuts, **init)

        make_block = partial(Block, config, implementation=implementation, **init)
        self.embedding = table()
        self.layers = Stack(config.layer_specs(), make_block, remat=remat, key=rngs.params())
        self.readout = Readout(config, rngs=rngs, **init)
        self.head = None if config.tie_embeddings else table()
        self.embedding_adapter: RowAdapter | None = nnx.data(None)
        self.head_adapter: RowAdapter | None = nnx.data(None)
        self.mtp = (
            MultiTokenPredictor(config, make_block, rngs=rngs, **init) if config.mtp else None
        )

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        *,
        replay: Selections | ArrayLike | None = None,
        record: bool = False,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], ModelStats]:
        """Logits and stats. For training use `lm_loss`, which never holds all the logits.

        Args:
            replay: choices to take instead of selecting. Their weights are still computed.
            record: put the choices in `stats.selections`.
        """
        options: dict[str, Any] = {"replay": replay, "static": {"record": record}}
        results = self.run(Decoder._logits_and_stats, tokens, segment_ids, key, **options)
        stats = dataclasses.replace(results.shared, selections=results.by_token)
        return results.by_column[..., : self.config.vocab_size], stats

    def _logits_and_stats(self, tokens: Tokens, record: bool) -> Results:
        layout = tokens.shard.layout
        residual, stats = self.residual(tokens)
        hidden = layout.pieces.to_blocks(self.readout(residual, layout))
        return Results(
            by_column=self.head_on(layout).logits(layout.in_order().gather_tokens(hidden)),
            by_token=stats.selections.layers_last() if record else None,
            shared=ModelStats(stats.router, stats.indexer),
        )

    def layout(self) -> Layout:
        """How a batch lies on the current mesh."""
        if not self.batch_invariant:
            return Layout.of(self.axes)
        require(
            self.implementation in (None, "xla"),
            f"batch_invariant cannot run with implementation={self.implementation!r}",
        )
        if self.config.router:
            require_per_token(self.config.router)
        return Layout.of(self.axes).batch_invariant()

    def run(
        self,
        function: Callable[..., Results],
        ids: Any,
        segment_ids: Any,
        key: Array | None = None,
        *,
        replay: Any = None,
        by_row: dict[str, Any] | None = None,
        shared: dict[str, Any] | None = None,
        static: dict[str, Any] | None = None,
        decoding: bool = False,
    ) -> Results:
        """Checks the tokens, and runs `function(model, tokens, **inputs)` on each device.

        Ids outside the vocabulary are refused, except on padding. Under `jit` they give NaN.
        """
        ids, segment_ids = (
            x if x is None or isinstance(x, jax.Array) else np.asarray(x)
            for x in (ids, segment_ids)
        )
        require(ids.ndim == 2 and ids.size, f"tokens must be [batch, seq], got {ids.shape}")
        if segment_ids is not None:
            ids = zero_padded_ids(ids, segment_ids)
        require_ids("tokens", ids, self.config.vocab_size)
        rows = {
            "ids": ids.astype(np.int32),
            "keys": None if key is None else row_keys(key, len(ids)),
        }
        if replay is not None:
            replay = check_replay(replay, self.config, ids.shape, segment_ids)
        return run_sharded(
            _with_tokens,
            self,
            self.layout().by_rows() if decoding else self.layout(),
            ids,
            segment_ids,
            by_token={"replay": replay or Selections()},
            by_row=rows | (by_row or {}),
            shared=shared or {},
            static={"function": function, **(static or {})},
        )

    def embed(self, tokens: Tokens) -> Float[Array, "batch own d_model"]:
        layout = tokens.shard.layout
        rows = self._vocabulary(self.embedding, self.embedding_adapter, layout).embed(tokens.rows)
        scale = self.config.embedding_scale
        return stage(
            lambda: (rows.astype(jnp.float32) * scale).astype(self.dtype),
            invariant=layout.invariant,
        )

    def residual(self, tokens: Tokens) -> tuple[Array, LayerStats]:
        """The last layer's output."""
        x, replay = self._first_residual(tokens), tokens.replay
        if jax.tree.leaves(replay):
            faulty = is_faulty(replay, self.config, tokens.shard.documents)
            x = jnp.where(jnp.expand_dims(faulty, range(2, x.ndim)), jnp.nan, x)
        return self.layers(x, tokens)

    def head_on(self, layout: Layout) -> Vocabulary:
        if self.head is None:
            return self._vocabulary(self.embedding, self.embedding_adapter, layout)
        return self._vocabulary(self.head, self.head_adapter, layout)

    def init_cache(self, batch: int, capacity: int) -> list[Any]:
        """Room for `capacity` tokens per row."""
        cache = self.layers.swap_cache_axes(self.layers.init_cache(batch, capacity, self.dtype))
        return place(cache, self.layout().by_rows().spec_of_rows(batch))

    def decode(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        cache: list[Any],
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], list[Any]]:
        """Logits for tokens that continue each row; `segment_ids` of 0 marks padding."""
        results = self.run(
            Decoder._decode, tokens, segment_ids, by_row={"cache": cache}, decoding=True
        )
        return results.by_token, results.by_row

    def _decode(self, tokens: Tokens, cache: list[Any]) -> Results:
        hidden, cache, _ = self.advance(tokens, self.layers.swap_cache_axes(cache))
        logits = self.head_on(tokens.shard.layout).logits(hidden)
        return Results(by_token=logits, by_row=self.layers.swap_cache_axes(cache))

    def advance(self, tokens: Tokens, cache: list[Any]) -> tuple[Array, list[Any], Selections]:
        """One device's part of `decode`, up to the head's input."""
        layout, x = tokens.shard.layout, self._first_residual(tokens)
        x, cache, chosen = stage(self.layers.decode, x, tokens, cache, invariant=layout.invariant)
        return self.readout(x, layout), cache, chosen

    def update_bias(self, stats: ModelStats) -> None:
        """Moves each expert bias by its own layer's stats of a whole optimizer step."""
        moe_layers = [i for i, spec in enumerate(self.config.layer_specs()) if spec.router]
        rows = [
            (block.ffn, np.searchsorted(moe_layers, layers))
            for block, layers in self.layers.blocks()
        ]
        if self.mtp is not None and len(stats.counts) > len(moe_layers):
            rows.append((self.mtp.block.ffn, np.asarray(len(moe_layers))))
        for ffn, row in rows:
            if isinstance(ffn, MoE):
                ffn.update_bias(jax.tree.map(itemgetter(row), stats.router))

    def _vocabulary(
        self, table: nnx.Param, adapter: RowAdapter | None, layout: Layout
    ) -> Vocabulary:
        table, adapter = gather_weights((table, adapter), layout)
        own = Vocabulary.of(table[...], self.config.vocab_size, layout, self.config.logit_scale)
        if adapter is None:
            return own
        return own._replace(rows=adapter.added_to(own.rows, layout.tensor_index * len(own.rows)))

    def _first_residual(self, tokens: Tokens) -> Array:
        x = self.embed(tokens)
        if hyper := self.config.hyper_connections:
            return jnp.repeat(x[:, :, None], hyper.streams, axis=2)
        return x


def _with_tokens(
    model: Decoder,
    shard: Shard,
    ids: Array,
    keys: Any,
    replay: Selections,
    function: Callable[..., Results],
    **inputs: Any,
) -> Results:
    rows = pad_axis(ids, 1, shard.rows.real.shape[1])
    return function(model, Tokens(rows, shard, keys, replay), **inputs)
