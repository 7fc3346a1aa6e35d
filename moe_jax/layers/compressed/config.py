"""The shape of a compressed attention layer. The defaults are DeepSeek-V4-Flash's."""

import dataclasses
from typing import Literal, get_args

from moe_jax.errors import require, require_choice, require_integers, require_numbers
from moe_jax.kernels.indexer import Target
from moe_jax.layers.rope import Rope, Yarn

Kind = Literal["window", "sparse", "heavy"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    """Every kind sees a window of tokens and a sink.

    "sparse" adds the entries that an indexer picks, each pooled from overlapping groups of
    `sparse_ratio` tokens. "heavy" adds all entries pooled from groups of `heavy_ratio`.
    """

    kind: Kind = "sparse"
    num_heads: int = 64
    head_dim: int = 512
    rope_dim: int = 64
    query_rank: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    window: int = 128
    sparse_ratio: int = 4
    heavy_ratio: int = 128
    indexer: IndexerConfig = IndexerConfig()
    window_rope: Rope = Rope(10_000.0)  # noqa: RUF009
    compressed_rope: Rope = Rope(160_000.0, Yarn(16.0, 65_536))  # noqa: RUF009

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, get_args(Kind))
        require_integers(self, "num_heads", "head_dim", "query_rank", "output_groups")
        require_integers(self, "output_rank", "window", "sparse_ratio", "heavy_ratio", "rope_dim")
        require(
            self.num_heads % self.output_groups == 0,
            f"output_groups ({self.output_groups}) must divide num_heads ({self.num_heads})",
        )
        require(
            self.rope_dim % 2 == 0 and self.rope_dim <= self.head_dim,
            f"rope_dim ({self.rope_dim}) must be even and at most head_dim ({self.head_dim})",
        )
        require(
            self.kind != "sparse" or self.rope_dim <= self.indexer.head_dim,
            f"rope_dim ({self.rope_dim}) exceeds indexer.head_dim ({self.indexer.head_dim})",
        )

    @property
    def ratio(self) -> int:
        """Tokens per entry."""
        return self.sparse_ratio if self.kind == "sparse" else self.heavy_ratio

    @property
    def rope(self) -> Rope:
        """The one table that serves queries, keys, entries and the indexer."""
        return self.window_rope if self.kind == "window" else self.compressed_rope
