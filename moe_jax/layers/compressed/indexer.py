"""The small attention that decides which entries the large one reads."""

import dataclasses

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
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        heads, width = config.indexer.num_heads, config.indexer.head_dim
        self.query = Linear(config.query_rank, heads * width, param_dtype=param_dtype, rngs=rngs)
        self.weights = Linear(d_model, heads, param_dtype=param_dtype, rngs=rngs)
        self.compressor = Compressor(
            d_model, width, config, norm_eps=norm_eps, param_dtype=param_dtype, rngs=rngs
        )

    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        query_latent: Float[Array, "batch seq query_rank"],
        position: Int[Array, "batch seq"],
        real: Bool[Array, "batch seq"],
        cache: CompressorCache | None = None,
    ) -> tuple[IndexInputs, Span, CompressorCache | None]:
        """The operands of `select_entries`. No gradient passes back into the model."""
        x, query_latent = lax.stop_gradient((x, query_latent))
        heads, width = self.config.indexer.num_heads, self.config.indexer.head_dim
        queries = self.query(query_latent).reshape(*real.shape, heads, width)
        queries = self.config.rope.rotate_tail(queries, position, self.config.rope_dim)
        weights = self.weights.in_float32(x) * (heads * width) ** -0.5
        keys, visible, cache = self.compressor(x, position, real, cache)
        return IndexInputs(queries, weights, keys), visible, cache
