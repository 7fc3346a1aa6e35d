"""Kernels that are made for a causal pattern: cuDNN and splash.

Any other spans reach them as masks, for a chunk of queries at a time.
"""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.chunks import Span, over_chunks
from moe_jax.kernels.common import Kernel, pad_axis, round_up, trim_to
from moe_jax.kernels.external import differentiable_without_types

MASKED_CHUNK = 2048


class Causal(NamedTuple):
    """Says that query i is key i, and that each span is its document so far, or is empty."""

    window: int | None
    documents: Int[Array, "batch seq"] | None
    """Equal within a document. None where each row is one."""


class CausalKernel(Kernel, abc.ABC):
    block: int
    """Lengths are padded to multiples of it."""
    takes_documents: bool

    def wastes_work(self, queries: int, causal: Causal | None) -> bool:
        """In decoding, most of a block would be padding."""
        return causal is None and queries < self.block

    @abc.abstractmethod
    def causal(
        self,
        qkv: list[Array],
        sink: Array | None,
        documents: Array | None,
        *,
        scale: float,
        window: int | None,
    ) -> Array: ...

    @abc.abstractmethod
    def masked(
        self,
        qkv: list[Array],
        sink: Array | None,
        mask: Bool[Array, "batch seq keys"],
        *,
        scale: float,
    ) -> Array: ...

    def attend(
        self, qkv: list[Array], span: Span, sink: Array | None, scale: float, causal: Causal | None
    ) -> Array:
        shape, width = (*qkv[0].shape[:3], qkv[2].shape[3]), max(x.shape[3] for x in qkv)

        def in_blocks(x: Array, value: int = 0) -> Array:
            return pad_axis(x, 1, round_up(x.shape[1], self.block), value)

        qkv = [pad_axis(in_blocks(x), 3, round_up(width, 8)) for x in qkv]

        @jax.checkpoint
        def attend_chunk(_: None, __: Array, chunk: tuple[Array, Span]) -> tuple[None, Array]:
            queries, (first, stop) = chunk
            # The kernels give NaN where a query sees nothing.
            span = Span(jnp.where(first < stop, first, 0), jnp.where(first < stop, stop, 1))
            operands = [queries, *qkv[1:]], sink, span.mask(0, qkv[1].shape[1])
            return None, differentiable_without_types(self.masked, *operands, scale=scale)

        if causal is not None and (causal.documents is None or self.takes_documents):
            documents = None if causal.documents is None else in_blocks(causal.documents, -1)
            options = {"scale": scale, "window": causal.window}
            output = differentiable_without_types(self.causal, qkv, sink, documents, **options)
        else:
            chunk = min(round_up(MASKED_CHUNK, self.block), qkv[0].shape[1])
            _, output = over_chunks(
                attend_chunk, None, (qkv[0], Span(*map(in_blocks, span))), chunk
            )
        return jnp.where((span.first < span.stop)[..., None, None], trim_to(output, shape), 0)
