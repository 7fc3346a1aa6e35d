"""The expert operation: each token through the experts it chose, weighted and summed."""

from moe_jax.kernels.grouped_matmul.api import apply_experts
from moe_jax.kernels.grouped_matmul.mlp import ExpertExtras, ExpertMatrices, SwiGLU

__all__ = ["ExpertExtras", "ExpertMatrices", "SwiGLU", "apply_experts"]
