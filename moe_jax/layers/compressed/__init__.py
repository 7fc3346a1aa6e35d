"""DeepSeek-V4's compressed sparse attention."""

from moe_jax.layers.compressed.attention import CompressedCache, CompressedSparseAttention
from moe_jax.layers.compressed.compressor import Compressor
from moe_jax.layers.compressed.config import CompressedAttentionConfig, IndexerConfig
from moe_jax.layers.compressed.indexer import Indexer, IndexerStats

__all__ = [
    "CompressedAttentionConfig",
    "CompressedCache",
    "CompressedSparseAttention",
    "Compressor",
    "Indexer",
    "IndexerConfig",
    "IndexerStats",
]
