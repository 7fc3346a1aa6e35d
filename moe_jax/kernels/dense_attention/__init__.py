"""Grouped-query attention in which each query sees one contiguous span of keys."""

from moe_jax.kernels.dense_attention.api import dense_attention

__all__ = ["dense_attention"]
