"""Splash attention."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

from moe_jax.kernels.attention.causal import CausalKernel
from moe_jax.kernels.common import TPU_DTYPES, largest_tile


@dataclasses.dataclass(frozen=True)
class Kernels(CausalKernel):
    tile: int = 512

    name, dtypes, block, takes_documents = "splash", TPU_DTYPES, 128, True

    def causal(
        self,
        qkv: list[Array],
        sink: Array | None,
        documents: Array | None,
        *,
        scale: float,
        window: int | None,
    ) -> Array:
        _, length, heads, _ = qkv[0].shape
        shape = length, length
        mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
        every_head = splash.MultiHeadMask([mask] * heads)
        return lax.map(
            lambda row: self._row(row[0], sink, every_head, row[1], scale), (qkv, documents)
        )

    def masked(self, qkv: list[Array], sink: Array | None, mask: Array, *, scale: float) -> Array:
        return lax.map(lambda row: self._row(row[0], sink, row[1][None], None, scale), (qkv, mask))

    def _row(self, qkv: list[Array], sink: Any, mask: Any, documents: Any, scale: float) -> Array:
        queries, keys, values = (x.swapaxes(0, 1) for x in qkv)
        q, kv = (largest_tile(x.shape[1], self.tile, self.block) for x in (queries, keys))
        sizes = splash.BlockSizes(q, kv, None, q, kv, None, q, kv)
        kernel = splash.make_splash_mha_single_device(
            mask, block_sizes=sizes, residual_checkpoint_name="attention"
        )
        # This flag only names a scope, and JAX cannot read it under jit.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        segments = None if documents is None else splash.SegmentIds(documents, documents)
        queries = (queries.astype(jnp.float32) * scale).astype(queries.dtype)
        # Splash gives the sink's gradient in the queries' dtype.
        sink = None if sink is None else sink.astype(queries.dtype)
        return kernel(queries, keys, values, segments, sink).swapaxes(0, 1)
