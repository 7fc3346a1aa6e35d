"""The one decoder that every family shares."""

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

from moe_jax.errors import require, require_ids, require_shape
from moe_jax.kernels.common import Implementation, check_implementation, pad_axis
from moe_jax.layers.basic import model_cut
from moe_jax.layers.moe import MoE
from moe_jax.models.block import Block, LayerStats, Tokens
from moe_jax.models.config import ModelConfig
from moe_jax.models.mtp import MultiTokenPredictor, Readout
from moe_jax.models.stack import Stack
from moe_jax.models.stats import ModelStats
from moe_jax.routing.noise import row_keys
from moe_jax.sharding import (
    Axes,
    Cut,
    Layout,
    Results,
    Shard,
    gather_weights,
    new_weight,
    place,
    run_sharded,
)
from moe_jax.sharding.vocabulary import Vocabulary


class Decoder(nnx.Module):
    """A causal language model.

    Args:
        dtype: of the computation. Logits, norms and routing use float32 regardless.
        axes: the roles of the mesh's axes, if it is not from `make_mesh`.
        remat: keep only each layer's input for the backward pass, and recompute the rest.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        implementation: Implementation | None = None,
        remat: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.config, self.dtype, self.axes = config, jnp.dtype(dtype), axes
        self.implementation = implementation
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
        self.mtp = (
            MultiTokenPredictor(config, make_block, rngs=rngs, **init) if config.mtp else None
        )

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        *,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], ModelStats]:
        """Logits and stats. For training use `lm_loss`, which never holds all the logits."""
        results = self.run(Decoder._logits_and_stats, tokens, segment_ids, key)
        return results.by_column[..., : self.config.vocab_size], results.shared

    def _logits_and_stats(self, tokens: Tokens) -> Results:
        layout = tokens.shard.layout
        residual, stats = self.residual(tokens)
        hidden = layout.pieces.to_blocks(self.readout(residual, layout))
        logits = self.head_on(layout).logits(layout.in_order().gather_tokens(hidden))
        return Results(by_column=logits, shared=ModelStats(*stats))

    def run(
        self,
        function: Callable[..., Results],
        ids: Any,
        segment_ids: Any,
        key: Array | None = None,
        *,
        by_row: dict[str, Any] | None = None,
        shared: dict[str, Any] | None = None,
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
            require_shape("segment_ids", segment_ids, ids.shape)
            ids = ids * (segment_ids != 0)
        require_ids("tokens", ids, self.config.vocab_size)
        rows = {
            "ids": ids.astype(np.int32),
            "keys": None if key is None else row_keys(key, len(ids)),
        }
        layout = Layout.of(self.axes)
        return run_sharded(
            _with_tokens,
            self,
            layout.by_rows() if decoding else layout,
            ids,
            segment_ids,
            by_row=rows | (by_row or {}),
            shared=shared or {},
            static={"function": function},
        )

    def embed(self, tokens: Tokens) -> Float[Array, "batch own d_model"]:
        layout = tokens.shard.layout
        table = gather_weights(self.embedding, layout)[...]
        rows = Vocabulary.of(table, self.config.vocab_size, layout).embed(tokens.rows)
        return (rows.astype(jnp.float32) * self.config.embedding_scale).astype(self.dtype)

    def residual(self, tokens: Tokens) -> tuple[Array, LayerStats]:
        """The last layer's output."""
        return self.layers(self._first_residual(tokens), tokens)

    def head_on(self, layout: Layout) -> Vocabulary:
        table = gather_weights(self.embedding if self.head is None else self.head, layout)[...]
        return Vocabulary.of(table, self.config.vocab_size, layout, self.config.logit_scale)

    def init_cache(self, batch: int, capacity: int) -> list[Any]:
        """Room for `capacity` tokens per row."""
        cache = self.layers.swap_cache_axes(self.layers.init_cache(batch, capacity, self.dtype))
        return place(cache, Layout.of(self.axes).by_rows().spec_of_rows(batch))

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
        hidden, cache = self.advance(tokens, self.layers.swap_cache_axes(cache))
        logits = self.head_on(tokens.shard.layout).logits(hidden)
        return Results(by_token=logits, by_row=self.layers.swap_cache_axes(cache))

    def advance(self, tokens: Tokens, cache: list[Any]) -> tuple[Array, list[Any]]:
        """One device's part of `decode`, up to the head's input."""
        residual, cache = self.layers.decode(self._first_residual(tokens), tokens, cache)
        return self.readout(residual, tokens.shard.layout), cache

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
    function: Callable[..., Results],
    **inputs: Any,
) -> Results:
    rows = pad_axis(ids, 1, shard.rows.real.shape[1])
    return function(model, Tokens(rows, shard, keys), **inputs)
