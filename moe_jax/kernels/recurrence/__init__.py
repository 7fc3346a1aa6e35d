"""The linear recurrence of Gated DeltaNet, KDA and Mamba-2, and the convolution before it."""

from moe_jax.kernels.recurrence.api import linear_recurrence
from moe_jax.kernels.recurrence.context_parallel import recurrence_in_pieces
from moe_jax.kernels.recurrence.convolution import continue_convolution, short_convolution

__all__ = ["continue_convolution", "linear_recurrence", "recurrence_in_pieces", "short_convolution"]
