"""The public function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.chunks import MASKED, Span
from moe_jax.kernels.common import Implementation, Kernel
from moe_jax.kernels.sparse_attention import invariant, reference, xla
from moe_jax.kernels.sparse_attention.operands import Operands, attend
from moe_jax.kernels.support import as_support, without_repeats
from moe_jax.manual_axes import vary_together


@partial(jax.jit, static_argnames=("window", "scale", "unique_indices", "implementation"))
@jax.named_scope("sparse_attention")
def sparse_attention(
    queries: Float[Array, "batch seq heads d"],
    window_kv: Float[Array, "batch history_and_seq d"],
    window_lengths: Int[Array, "batch seq"],
    sink: Float[Array, " heads"],
    entries: Float[Array, "batch entries d"] | None = None,
    visible: Int[Array, "batch seq k"] | Span | None = None,
    *,
    window: int,
    scale: float,
    unique_indices: bool = False,
    implementation: Implementation | Kernel | None = None,
) -> tuple[Float[Array, "batch seq heads d"], Float[Array, "batch seq heads"]]:
    """One softmax over a query's window, its entries and the sink. Keys are also values.

    Args:
        window_kv: the queries' own rows, after any earlier ones.
        window_lengths: how many rows, ending with its own, a query may see: its
            document so far. It sees at most `window` of them.
        visible: each query's entries, as a span or as indices with -1 for none.
        unique_indices: a promise that saves a sort. Without it, a repeat counts once.

    Returns:
        The output; and, without a gradient, the log-sum-exp of window and sink alone.
    """
    batch, length, heads, width = queries.shape
    require_shape("window_kv", window_kv, (batch, max(window_kv.shape[1], length), width))
    require_shape("window_lengths", window_lengths, (batch, length))
    require_shape("sink", sink, (heads,))
    require((entries is None) == (visible is None), "pass entries and visible together")

    support = None
    if entries is not None and visible is not None and entries.size:
        require_shape("entries", entries, (batch, entries.shape[1], width))
        if not (unique_indices or isinstance(visible, Span)):
            visible = without_repeats(visible)
        entries, support = entries.astype(queries.dtype), as_support(visible, entries.shape[1])
    else:
        entries = None

    # Exactly window - 1 rows of history, so that a chunk's band starts at the chunk's index.
    missing = window - 1 - (window_kv.shape[1] - length)
    window_kv = window_kv.astype(queries.dtype)
    window_kv = lax.pad(
        window_kv, jnp.zeros((), queries.dtype), [(0, 0, 0), (missing, 0, 0), (0, 0, 0)]
    )
    seen = jnp.minimum(window_lengths, jnp.arange(length) + window - max(missing, 0))
    seen = jnp.clip(seen, 0, window).astype(jnp.int32)

    # Starting above MASKED gives masked keys no weight even before a real one is seen.
    sink = jnp.maximum(sink.astype(jnp.float32), MASKED / 2)
    operands = vary_together(Operands(queries, window_kv, seen, sink, entries, support))
    if is_batch_invariant():
        output, local_log_mass = invariant.attend(operands, window_lengths, scale)
    elif implementation == "reference":
        output, local_log_mass = reference.attend(operands, scale)
    else:
        output, local_log_mass = run_chosen(
            "sparse_attention", implementation, partial(_attend, scale), operands
        )
    return output, lax.stop_gradient(local_log_mass)


def _attend(scale: float, kernel: Any, operands: Operands) -> tuple[Array, Array]:
    if kernel:
        kernel.require_dtype(operands.queries.dtype)
    return attend(operands, scale, kernel or xla)
