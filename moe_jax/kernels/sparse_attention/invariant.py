"""The forward pass for batch invariance."""

from functools import partial
from typing import Any

from jaxtyping import Array, Int

from moe_jax.kernels.anchored import KEY_BLOCK, over_anchored_blocks
from moe_jax.kernels.chunks import Span, over_chunks
from moe_jax.kernels.common import round_up
from moe_jax.kernels.sparse_attention.operands import Operands
from moe_jax.kernels.sparse_attention.xla import add_keys, only_sink
from moe_jax.kernels.support import Gathered, plan_tiling


def attend(
    operands: Operands, document_lengths: Int[Array, "batch seq"] | None, scale: float
) -> tuple[Array, Array]:
    queries, window_kv, _, sink, entries, support = operands
    block = min(round_up(operands.window, 16), KEY_BLOCK)

    def attend_chunk(_: None, __: Array, chunk: Any) -> tuple[None, tuple[Array, Array]]:
        q, window, origin, support = chunk
        from_window, from_entries = (partial(add_keys, q, scale, x) for x in (window_kv, entries))
        local = softmax = only_sink(q, sink)
        if window is not None:
            local = softmax = over_anchored_blocks(window, origin, from_window, local, block)
        if isinstance(support, Span):
            softmax = over_anchored_blocks(support, support.first, from_entries, local)
        elif support is not None:
            softmax = from_entries(Gathered(*support), local)
        return None, (softmax.output.astype(q.dtype), local.log_mass[..., 0])

    window = origin = None
    if document_lengths is not None:
        window = operands.window_span
        origin = window.stop - document_lengths
    chunks = queries, window, origin, support
    size = plan_tiling(queries.shape, support, 2**30, operands.window).chunk
    return over_chunks(attend_chunk, None, chunks, size)[1]
