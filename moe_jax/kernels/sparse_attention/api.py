"""The public function."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.errors import require, require_shape
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.sparse_attention import reference, xla
from moe_jax.kernels.support import as_support
from moe_jax.varying import vary_together


@partial(jax.jit, static_argnames=("window", "scale", "implementation"))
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
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch seq heads d"], Float[Array, "batch seq heads"]]:
    """One softmax over a query's window, its entries and the sink. Keys are also values.

    Args:
        window_kv: the queries' own rows, after any earlier ones.
        window_lengths: how many rows, ending with its own, a query sees; at most `window`.
        visible: each query's entries, as a span or as distinct indices with -1 for none.

    Returns:
        The output; and, without a gradient, the log-sum-exp of window and sink alone.
    """
    check_implementation(implementation, has_pallas=False)
    batch, length, heads, width = queries.shape
    require_shape("window_kv", window_kv, (batch, max(window_kv.shape[1], length), width))
    require_shape("window_lengths", window_lengths, (batch, length))
    require_shape("sink", sink, (heads,))
    require((entries is None) == (visible is None), "pass entries and visible together")

    support = None
    if entries is not None and visible is not None and entries.size:
        require_shape("entries", entries, (batch, entries.shape[1], width))
        entries, support = entries.astype(queries.dtype), as_support(visible, entries.shape[1])
    else:
        entries = None

    # Exactly window - 1 rows of history, so that a chunk's band starts at the chunk's index.
    missing = window - 1 - (window_kv.shape[1] - length)
    window_kv = window_kv.astype(queries.dtype)
    window_kv = lax.pad(
        window_kv, jnp.zeros((), queries.dtype), [(0, 0, 0), (missing, 0, 0), (0, 0, 0)]
    )
    window_lengths = jnp.minimum(window_lengths, jnp.arange(length) + window - max(missing, 0))
    window_lengths = jnp.minimum(window_lengths, window)

    attend = reference.attend if implementation == "reference" else xla.attend
    operands = queries, window_kv, window_lengths, sink.astype(jnp.float32), entries, support
    output, local_log_mass = attend(*vary_together(operands), scale)
    return output, lax.stop_gradient(local_log_mass)
