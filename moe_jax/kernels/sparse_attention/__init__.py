"""DeepSeek-V4's attention core: a window of tokens, some compressed entries and a sink."""

from moe_jax.kernels.sparse_attention.api import sparse_attention

__all__ = ["sparse_attention"]
