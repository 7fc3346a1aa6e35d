"""The public function, and DeepSeek-V4's form of it, which adds a sliding window."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax._compat import standard_promotion
from moe_jax.errors import require, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.attention import xla as flash
from moe_jax.kernels.attention.checks import check_heads, logit_scale
from moe_jax.kernels.choice import run_chosen
from moe_jax.kernels.chunks import MASKED, Masked, Span
from moe_jax.kernels.common import Implementation, Kernel, pad_axis
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.sparse_attention import reference, xla
from moe_jax.kernels.sparse_attention.operands import Operands, attend
from moe_jax.kernels.support import MASK_UP_TO, as_support, dense_mask, without_repeats
from moe_jax.manual_axes import vary_together


@standard_promotion()
def sparse_attention(
    queries: Float[Array, "batch seq heads d"],
    keys: Float[Array, "batch keys *kv_heads d"],
    values: Float[Array, "batch keys *kv_heads d_value"] | None,
    indices: Int[Array, "batch seq *kv_heads k"],
    *,
    scale: float | None = None,
    sink: Float[Array, " heads"] | None = None,
    unique_indices: bool = False,
    implementation: Implementation | Kernel | None = None,
) -> Float[Array, "batch seq heads d_value"]:
    """Top-k attention: each query attends only to the keys that `indices` names for it.

    Time and memory follow `seq * k`, in the backward pass too: the selected keys are gathered,
    or, where they are more than a sixth of all, the others are masked. With under 16 heads, a
    CPU masks up to five times as many.

    Args:
        queries: [batch, seq, heads, d].
        keys: [batch, keys, kv_heads, d]; or [batch, keys, d] if all heads share them (MQA).
        values: likewise, of any width. None reads the keys as the values, in half the work.
        indices: [batch, seq, k], or [batch, seq, kv_heads, k] for a choice per key head. They
            are the only mask, causal or other. -1, or any index out of range, names no key,
            and a query without keys gives zeros.
        scale: of the logits; None is `d ** -0.5`.
        sink: [heads], one more logit in each softmax, whose value is zero.
        unique_indices: a promise that saves a sort. Without it, a repeat counts once.
        implementation: a kernel's name, which runs or raises; None picks one for the device.

    Returns:
        [batch, seq, heads, d_value] in the queries' dtype.
    """
    keys = keys[:, :, None] if keys.ndim == 3 else keys
    values = values[:, :, None] if values is not None and values.ndim == 3 else values
    check_heads(queries, keys, keys if values is None else values, sink)
    (batch, length, heads, _), kv_heads = queries.shape, keys.shape[2]
    require(
        jnp.issubdtype(indices.dtype, jnp.integer)
        and indices.shape[:-1] in ((batch, length), (batch, length, kv_heads)),
        f"indices must be integers of shape ({batch}, {length}, k) or "
        f"({batch}, {length}, {kv_heads}, k), got {indices.dtype}{indices.shape}",
    )
    sink = jnp.full(heads, MASKED) if sink is None else sink
    static = logit_scale(scale, queries), unique_indices, implementation
    return _attend_by_key_head(queries, keys, values, indices, sink, *static)


@partial(jax.jit, static_argnums=(5, 6, 7))
@jax.named_scope("sparse_attention")
def _attend_by_key_head(
    queries: Array,
    keys: Array,
    values: Array | None,
    indices: Array,
    sink: Array,
    scale: float,
    unique_indices: bool,
    implementation: Implementation | Kernel | None,
) -> Array:
    width, kv_heads = (keys if values is None else values).shape[3], keys.shape[2]
    if not (queries.size and keys.size and indices.size):
        return jnp.zeros_like(queries, shape=(*queries.shape[:3], width))
    indices = indices.astype(jnp.int32)
    has_one_mask = values is not None and indices.ndim == 3
    if has_one_mask and masks_keys(
        keys.shape[1], indices.shape[2], queries.shape[2], implementation
    ):
        return _attend_with_mask(queries, keys, values, indices, sink, scale)
    if values is not None:  # One gather then brings a key and its value.
        keys = jnp.concatenate([keys.astype(queries.dtype), values.astype(queries.dtype)], axis=3)
        queries = pad_axis(queries, 3, keys.shape[3])
    indices = indices if unique_indices else without_repeats(indices)

    def attend_group(group: Any) -> Array:
        queries, keys, sink, own = group
        support = as_support(indices if own is None else own, keys.shape[1])
        operands = Operands(queries, None, None, sink, keys.astype(queries.dtype), support)
        return _run(operands, None, scale, implementation)[0][..., keys.shape[2] - width :]

    groups = (
        rearrange(queries, "b s (g r) d -> g b s r d", g=kv_heads),
        jnp.moveaxis(keys, 2, 0),
        sink.reshape(kv_heads, -1),
        jnp.moveaxis(indices, 2, 0) if indices.ndim == 4 else None,
    )
    if kv_heads == 1:
        return attend_group(jax.tree.map(lambda x: x[0], groups))
    return rearrange(lax.map(attend_group, groups), "g b s r d -> b s (g r) d")


def masks_keys(
    num_keys: int, top_k: int, heads: int, implementation: Implementation | Kernel | None
) -> bool:
    """Whether so many of the keys are selected that masked FlashAttention beats the gather."""
    is_xla = implementation in (None, "xla") and not is_batch_invariant()
    # A CPU's gather takes as long for a few heads as for 16, and the mask's time follows them.
    fewer = 16 / min(max(heads, 3), 16) if device_class() == "cpu" else 1
    return is_xla and num_keys <= MASK_UP_TO * fewer * top_k


def _attend_with_mask(
    queries: Array, keys: Array, values: Any, indices: Array, sink: Array, scale: float
) -> Array:
    # With so few keys, the mask is about as large as the indices.
    support: Any = as_support(indices, keys.shape[1])
    masked = Masked(support.bounds, dense_mask(support, flash.padded_length(keys.shape[1])))
    operands = queries, keys.astype(queries.dtype), values.astype(queries.dtype), masked
    return flash.attend(*vary_together((*operands, _finite(sink))), scale, None)


def _finite(sink: Array) -> Array:
    # Starting above MASKED gives masked keys no weight even before a real one is seen.
    return jnp.maximum(sink.astype(jnp.float32), MASKED / 2)


@standard_promotion()
@partial(jax.jit, static_argnames=("window", "scale", "unique_indices", "implementation"))
@jax.named_scope("sparse_attention")
def windowed_sparse_attention(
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

    operands = Operands(queries, window_kv, seen, sink, entries, support)
    return _run(operands, window_lengths, scale, implementation)


def _run(
    operands: Operands,
    document_lengths: Array | None,
    scale: float,
    implementation: Implementation | Kernel | None,
) -> tuple[Array, Array]:
    operands = vary_together(operands._replace(sink=_finite(operands.sink)))
    if is_batch_invariant():
        output, local_log_mass = xla.forward_invariantly(operands, document_lengths, scale)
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
