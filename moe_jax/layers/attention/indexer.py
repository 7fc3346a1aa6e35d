"""The lightning indexer: a small attention that decides which entries the large one reads."""

import dataclasses
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require_choice, require_integers, require_numbers
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import pad_axis
from moe_jax.kernels.indexer import (
    IndexInputs,
    Target,
    Teacher,
    captured_mass,
    indexer_loss,
    select_entries,
)
from moe_jax.layers.attention.compressor import Compressor, CompressorCache
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import Linear
from moe_jax.sharding import Context


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """An indexer of `num_heads` heads of `head_dim`, which picks `top_k` entries per token."""

    num_heads: int = 64
    head_dim: int = 128
    top_k: int = 512
    loss: float = 1.0
    """The coefficient of the KL loss, which alone trains the indexer."""
    target: Target = "joint"

    def __post_init__(self) -> None:
        require_integers(self, "num_heads", "head_dim", "top_k")
        require_numbers(self, "loss", zero=True)
        require_choice("target", self.target, get_args(Target))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexerStats:
    """An indexer's loss, as scalar sums that stack over layers and add over micro-batches."""

    kl_sum: Float[Array, "*layers"]
    tokens: Int[Array, "*layers"]
    captured_sum: Float[Array, "*layers"]
    choosing_tokens: Int[Array, "*layers"]
    """Tokens that see more entries than they may select. Counted with `measure_capture`."""
    coefficient: float = dataclasses.field(metadata={"static": True})
    choices: Int[Array, "*tokens top_k"] | None = None
    """With `record=True`: the selected entries, counted from the document's first."""

    @classmethod
    def empty(cls, real: Bool[Array, "batch seq"], coefficient: float) -> "IndexerStats":
        zero, tokens = jnp.zeros((), jnp.float32), real.sum(dtype=jnp.int32)
        return cls(zero, tokens, zero, jnp.zeros_like(tokens), coefficient)

    def __add__(self, other: "IndexerStats") -> "IndexerStats":
        return jax.tree.map(jnp.add, *(dataclasses.replace(x, choices=None) for x in (self, other)))

    def __radd__(self, zero: int) -> "IndexerStats":
        return self if zero == 0 else NotImplemented

    @standard_promotion()
    def loss(self, tokens: Int[Array, ""]) -> Float[Array, ""]:
        """This micro-batch's share of `aux_loss`, in a step of that many tokens."""
        return self.coefficient * self.kl_sum.sum() / jnp.maximum(tokens, 1)

    @property
    @standard_promotion()
    def kl(self) -> Float[Array, "*layers"]:
        """The unweighted loss: a mean over real tokens."""
        return self.kl_sum / jnp.maximum(self.tokens, 1)

    @property
    def aux_loss(self) -> Float[Array, ""]:
        return self.coefficient * self.kl.sum()

    @property
    @standard_promotion()
    def captured(self) -> Float[Array, ""]:
        """The mean share of dense attention's mass on entries that the selection holds."""
        return self.captured_sum.sum() / self.choosing_tokens.sum()


class IndexQueries(nnx.Module):
    """An `Indexer` that is given its keys."""

    def __init__(self, d_model: int, config: Any, *, dtype: Any = None, **options: Any) -> None:
        self.config, self.dtype, init = config, dtype, Init(**options)
        heads, width = config.indexer.num_heads, config.indexer.head_dim
        self.query = Linear(config.query_rank, heads * width, init)
        self.weights = Linear(d_model, heads, init)

    def for_keys(self, keys: Any, x: Array, query_latent: Array, position: Array) -> IndexInputs:
        x, latent = self._detached(x), self._detached(query_latent)
        heads, width = self.config.indexer.num_heads, self.config.indexer.head_dim
        queries = self.query(latent).reshape(*position.shape, heads, width)
        queries = self.config.rope.rotate_tail(queries, position, self.config.rope_dim)
        return IndexInputs(queries, self.weights.in_float32(x) * (heads * width) ** -0.5, keys)

    def _detached(self, x: Array) -> Array:
        return lax.stop_gradient(x).astype(self.dtype or x.dtype)


class Indexer(IndexQueries):
    """Projects [batch, seq, d_model] tokens to the queries and keys that rank a layer's entries.

    `config` is a `CompressedAttentionConfig`, and the options are `Layer`'s.
    """

    def __init__(self, d_model: int, config: Any, *, dtype: Any = None, **options: Any) -> None:
        super().__init__(d_model, config, dtype=dtype, **options)
        self.compressor = Compressor(d_model, config.indexer.head_dim, config, **options)

    @standard_promotion()
    def __call__(
        self,
        x: Float[Array, "batch seq d_model"],
        query_latent: Float[Array, "batch seq query_rank"],
        position: Int[Array, "batch seq"],
        real: Bool[Array, "batch seq"],
        cache: CompressorCache | None = None,
        ctx: Context | None = None,
    ) -> tuple[IndexInputs, Span, CompressorCache | None]:
        """The operands of `select_entries`. No gradient passes back into the model."""
        keys, visible, cache = self.compressor(self._detached(x), position, real, cache, ctx)
        return self.for_keys(keys, x, query_latent, position), visible, cache


def select(
    index: IndexInputs,
    visible: Span,
    top_k: int,
    ctx: Context,
    implementation: Any,
    choose: Any = None,
) -> tuple[Any, Any]:
    """Each token's entries, replayed if recorded: counted in its sequence, and in its document."""
    first, replay = visible.first[..., None], ctx.replay
    choose = choose or partial(select_entries, implementation=implementation)
    afresh = partial(choose, index, visible, top_k=top_k)

    if replay is None or not index.keys.shape[1]:
        selected = afresh()
    else:
        sees_any = (visible.first < visible.stop)[..., None]
        given = jnp.where((replay >= 0) & sees_any, first + replay, -1)
        is_gap = sees_any & (given < 0).all(-1, keepdims=True)
        selected = lax.cond(
            is_gap.any(),
            lambda: jnp.where(is_gap, pad_axis(afresh(), 2, top_k, -1), given),
            lambda: given,
        )
    return selected, pad_axis(jnp.where(selected >= 0, selected - first, -1), 2, top_k, -1)


@jax.named_scope("indexer")
def judge(
    stats: IndexerStats,
    index: IndexInputs,
    teacher: Teacher,
    selected: Any,
    visible: Span,
    config: IndexerConfig,
    scale: float,
    measure_capture: bool,
    implementation: Any,
) -> IndexerStats:
    """Adds how far the indexer's ranking is from that of the main attention, the `teacher`."""
    if config.loss:
        options: Any = {"target": config.target, "scale": scale, "implementation": implementation}
        kl_sum = indexer_loss(index, teacher, selected, visible, **options)
        stats = dataclasses.replace(stats, kl_sum=kl_sum)
    if measure_capture:
        choosing = visible.stop - visible.first > config.top_k
        captured = captured_mass(teacher, selected, visible, scale=scale).sum(where=choosing)
        stats = dataclasses.replace(
            stats, captured_sum=captured, choosing_tokens=choosing.sum(dtype=jnp.int32)
        )
    return stats
