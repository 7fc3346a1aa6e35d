"""The one decoder that every family shares."""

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
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.products import project
from moe_jax.layers.moe import MoE
from moe_jax.models.block import Block, LayerStats, Tokens
from moe_jax.models.config import ModelConfig
from moe_jax.models.mtp import MultiTokenPredictor, Readout
from moe_jax.models.stack import Stack
from moe_jax.models.stats import ModelStats
from moe_jax.routing.noise import row_keys


class Decoder(nnx.Module):
    """A causal language model.

    Args:
        dtype: of the computation. Logits, norms and routing use float32 regardless.
        remat: keep only each layer's input for the backward pass, and recompute the rest.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        remat: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.config, self.dtype = config, jnp.dtype(dtype)

        def table() -> nnx.Param:
            values = jax.random.normal(rngs.params(), (config.vocab_size, config.d_model))
            return nnx.Param((values * config.d_model**-0.5).astype(param_dtype))

        make_block = partial(Block, config, param_dtype=param_dtype, implementation=implementation)
        self.embedding = table()
        self.layers = Stack(config.layer_specs(), make_block, remat=remat, key=rngs.params())
        self.readout = Readout(config, param_dtype=param_dtype, rngs=rngs)
        self.head = None if config.tie_embeddings else table()
        self.mtp = (
            MultiTokenPredictor(config, make_block, param_dtype=param_dtype, rngs=rngs)
            if config.mtp
            else None
        )

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        *,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], ModelStats]:
        """Logits and stats. For training use `lm_loss`, which never holds all the logits."""
        return self._logits_and_stats(self.check_tokens(tokens, segment_ids, key))

    @jax.jit
    def _logits_and_stats(self, tokens: Tokens) -> tuple[Array, ModelStats]:
        residual, stats = self.residual(tokens)
        return self.logits(self.readout(residual)), ModelStats(*stats)

    def check_tokens(self, ids: Any, segment_ids: Any, key: Array | None = None) -> Tokens:
        """Refuses ids outside the vocabulary, except on padding. Under `jit` they give NaN."""
        ids, segment_ids = (
            x if x is None or isinstance(x, jax.Array) else np.asarray(x)
            for x in (ids, segment_ids)
        )
        require(ids.ndim == 2 and ids.size, f"tokens must be [batch, seq], got {ids.shape}")
        if segment_ids is not None:
            require_shape("segment_ids", segment_ids, ids.shape)
            ids = ids * (segment_ids != 0)
        require_ids("tokens", ids, self.config.vocab_size)
        keys = None if key is None else row_keys(key, len(ids))
        return Tokens(jnp.asarray(ids, jnp.int32), segment_ids, keys)

    def embed(self, ids: Int[Array, "batch seq"]) -> Float[Array, "batch seq d_model"]:
        rows = self.embedding[...].at[ids].get(mode="fill", wrap_negative_indices=False)
        return (rows.astype(jnp.float32) * self.config.embedding_scale).astype(self.dtype)

    def residual(self, tokens: Tokens) -> tuple[Array, LayerStats]:
        """The last layer's output."""
        return self.layers(self._first_residual(tokens.ids), tokens)

    def logits(self, hidden: Float[Array, "*tokens d_model"]) -> Float[Array, "*tokens vocab"]:
        head = (self.embedding if self.head is None else self.head)[...]
        return project(hidden, head.T) * self.config.logit_scale

    def init_cache(self, batch: int, capacity: int) -> list[Any]:
        """Room for `capacity` tokens per row."""
        return self.layers.init_cache(batch, capacity, self.dtype)

    def decode(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        cache: list[Any],
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
    ) -> tuple[Float[Array, "batch seq vocab"], list[Any]]:
        """Logits for tokens that continue each row; `segment_ids` of 0 marks padding."""
        hidden, cache = self.advance(self.check_tokens(tokens, segment_ids), cache)
        return self.logits(hidden), cache

    @jax.jit
    def advance(self, tokens: Tokens, cache: list[Any]) -> tuple[Array, list[Any]]:
        """`decode` up to the head's input."""
        residual, cache = self.layers.decode(self._first_residual(tokens.ids), tokens, cache)
        return self.readout(residual), cache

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

    def _first_residual(self, ids: Array) -> Array:
        x = self.embed(ids)
        if hyper := self.config.hyper_connections:
            return jnp.repeat(x[:, :, None], hyper.streams, axis=2)
        return x
