"""The small attention that decides which entries the large one reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.chunks import Span
from moe_jax.kernels.indexer import IndexInputs
from moe_jax.layers.basic import Linear
from moe_jax.layers.compressed.compressor import Compressor, CompressorCache
from moe_jax.layers.compressed.config import CompressedAttentionConfig
from moe_jax.sharding import Axes, Shard


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexerStats:
    """Sums that stack over layers and add over micro-batches; zero without an indexer."""

    kl_sum: Float[Array, "*layers"]
    tokens: Int[Array, "*layers"]
    captured_sum: Float[Array, "*layers"]
    choosing_tokens: Int[Array, "*layers"]
    """Tokens that see more entries than they may select. Counted with `measure_capture`."""
    coefficient: float = dataclasses.field(metadata={"static": True})

    def __add__(self, other: "IndexerStats") -> "IndexerStats":
        return jax.tree.map(jnp.add, self, other)

    @property
    def kl(self) -> Float[Array, "*layers"]:
        """The unweighted loss: a mean over real tokens."""
        return self.kl_sum / jnp.maximum(self.tokens, 1)

    @property
    def aux_loss(self) -> Float[Array, ""]:
        return self.coefficient * self.kl.sum()

    @property
    def captured(self) -> Float[Array, ""]:
        """The mean share of dense attention's mass on entries that the selection holds."""
        return self.captured_sum.sum() / self.choosing_tokens.sum()


class Indexer(nnx.Module):
    def __init__(
        self,
        d_model: int,
        config: CompressedAttentionConfig,
        *,
        norm_eps: float = 1e-6,
        param_dtype: DTypeLike = jnp.float32,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        heads, width = config.indexer.num_heads, config.indexer.head_dim
        init: dict[str, Any] = {"param_dtype": param_dtype, "axes": axes, "rngs": rngs}
        self.query = Linear(config.query_rank, heads * width, **init)
        self.weights = Linear(d_model, heads, **init)
        self.compressor = Compressor(d_model, width, config, norm_eps=norm_eps, **init)

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        query_latent: Float[Array, "batch seq query_rank"],
        position: Int[Array, "batch seq"],
        real: Bool[Array, "batch seq"],
        cache: CompressorCache | None = None,
    ) -> tuple[IndexInputs, Span, CompressorCache | None]:
        """The operands of `select_entries`. No gradient passes back into the model."""
        keys, visible, cache = self.compressor(lax.stop_gradient(x), position, real, cache)
        return self._inputs(x, query_latent, position, keys), visible, cache

    def on_shard(self, x: Array, query_latent: Array, shard: Shard) -> tuple[IndexInputs, Span]:
        keys, visible = self.compressor.on_shard(lax.stop_gradient(x), shard)
        return self._inputs(x, query_latent, shard.documents.position, keys), visible

    def _inputs(self, x: Array, query_latent: Array, position: Array, keys: Array) -> IndexInputs:
        x, query_latent = lax.stop_gradient((x, query_latent))
        heads, width = self.config.indexer.num_heads, self.config.indexer.head_dim
        queries = self.query(query_latent).reshape(*position.shape, heads, width)
        queries = self.config.rope.rotate_tail(queries, position, self.config.rope_dim)
        return IndexInputs(queries, self.weights.in_float32(x) * (heads * width) ** -0.5, keys)
