"""The grouped matmul, and the experts that are built from it."""

from moe_jax.kernels.grouped_matmul.api import apply_experts, grouped_matmul
from moe_jax.kernels.grouped_matmul.mlp import ExpertExtras, ExpertMatrices, SwiGLU

__all__ = ["ExpertExtras", "ExpertMatrices", "SwiGLU", "apply_experts", "grouped_matmul"]
