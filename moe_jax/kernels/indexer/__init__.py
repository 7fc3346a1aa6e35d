"""DeepSeek-V4's indexer: which entries each query reads, and the loss that trains it."""

from moe_jax.kernels.indexer.api import captured_mass, indexer_loss, select_entries
from moe_jax.kernels.indexer.inputs import IndexInputs, Target, Teacher

__all__ = ["IndexInputs", "Target", "Teacher", "captured_mass", "indexer_loss", "select_entries"]
