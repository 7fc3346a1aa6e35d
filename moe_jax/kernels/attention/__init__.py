"""Grouped-query attention in which each query sees one contiguous span of keys."""

from moe_jax.kernels.attention.api import dense_attention
from moe_jax.kernels.attention.causal import Causal

__all__ = ["Causal", "dense_attention"]
