"""Attention over the keys that each query selected, alone or beside a sliding window."""

from moe_jax.kernels.sparse_attention.api import (
    masks_keys,
    sparse_attention,
    windowed_sparse_attention,
)

__all__ = ["masks_keys", "sparse_attention", "windowed_sparse_attention"]
