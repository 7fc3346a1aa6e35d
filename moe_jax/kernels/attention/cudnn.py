"""cuDNN's fused attention."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array

from moe_jax.kernels.attention.causal import CausalKernel
from moe_jax.kernels.common import GPU_DTYPES
from moe_jax.kernels.devices import architecture, is_absent


@dataclasses.dataclass(frozen=True)
class Kernels(CausalKernel):
    name, dtypes, block, takes_documents = "cudnn", GPU_DTYPES, 64, False

    def causal(
        self,
        qkv: list[Array],
        sink: Array | None,
        documents: Array | None,
        *,
        scale: float,
        window: int | None,
    ) -> Array:
        local = None if window is None else (window - 1, 0)
        return self._attend(qkv, sink, scale=scale, is_causal=True, local_window_size=local)

    def masked(self, qkv: list[Array], sink: Array | None, mask: Array, *, scale: float) -> Array:
        return self._attend(qkv, sink, scale=scale, mask=mask[:, None])

    def _attend(self, qkv: list[Array], sink: Array | None, **options: Any) -> Array:
        queries, keys, values = qkv
        self.require_support("its GPU is not here" * is_absent())
        self.require_support("cuDNN's attention has no sinks" * (sink is not None))
        widest = 256 if architecture() == "hopper" else 128
        self.require_support(f"cuDNN's heads are at most {widest} wide" * (keys.shape[3] > widest))
        return jax.nn.dot_product_attention(
            queries, keys, values, implementation="cudnn", **options
        )
