"""tokamax's FlashAttention for GPUs, which takes each query's first and last key."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import tokamax
from jaxtyping import Array
from tokamax.ops import gpu

from moe_jax._compat import tokamax_mask
from moe_jax.kernels.attention.causal import Causal
from moe_jax.kernels.autodiff import with_backward_pass
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.common import GPU_DTYPES, Kernel, pad_to_multiples, trim_to
from moe_jax.kernels.devices import architecture, posing_as_the_default
from moe_jax.kernels.external import without_types
from moe_jax.kernels.tags import tag

WIDEST_IN_MOSAIC = {"hopper": 256, "blackwell": 128}


@dataclasses.dataclass(frozen=True)
class Kernels(Kernel):
    name, dtypes = "tokamax", GPU_DTYPES

    def attend(
        self, qkv: list[Array], span: Span, sink: Array | None, scale: float, causal: Causal | None
    ) -> Array:
        shape, width = (*qkv[0].shape[:3], qkv[2].shape[3]), max(x.shape[3] for x in qkv)
        self.require_support("its heads are at most 256 wide" * (width > 256))
        # A query that sees nothing would give NaN, so it is shown a key.
        sees_any = span.first < span.stop
        own = jnp.arange(shape[1]) if causal else 0
        span = Span(jnp.where(sees_any, span.first, own), jnp.where(sees_any, span.stop, own + 1))
        qkv = [pad_to_multiples(x, 64) for x in qkv]
        output = _attend(qkv, span, sink, self.operation(width), scale, causal is not None)
        return jnp.where(sees_any[..., None, None], trim_to(output, shape), 0)

    def operation(self, width: int) -> Any:
        if width <= WIDEST_IN_MOSAIC.get(architecture(), 0):
            return gpu.PallasMosaicFlashAttention()
        return gpu.PallasTritonFlashAttention()


def _forward(qkv: Any, span: Span, sink: Any, operation: Any, scale: float, is_causal: bool) -> Any:
    def run(qkv: Any, span: Span) -> Any:
        return operation(*qkv, **_options(span, scale, is_causal), return_residuals=True)

    output, (top, mass) = _call(run, qkv, span)  # Each [batch, heads, seq].
    if sink is not None:  # With the sink in their sums, the kernel's backward pass is right too.
        with_sink = jnp.maximum(top, sink[:, None])
        of_keys = mass * jnp.exp(top - with_sink)
        top, mass = with_sink, of_keys + jnp.exp(sink[:, None] - with_sink)
        output = (output * (of_keys / mass).mT[..., None]).astype(output.dtype)
    output, top, mass = tag((output, top, mass), "attention")
    return output, (qkv, span, sink, output, (top, mass))


def _backward(operation: Any, scale: float, is_causal: bool, saved: Any, doutput: Array) -> Any:
    def run(qkv: Any, span: Span, *results: Any) -> list[Array]:
        bound = operation.bind(*qkv, **_options(span, scale, is_causal))
        found = operation.vjp(*results, *bound.args, **bound.kwargs)
        return [found[name] for name in "qkv"]

    qkv, span, sink, output, (top, mass) = saved
    dqkv, dsink = _call(run, qkv, span, (top, mass), output, doutput), None
    if sink is not None:
        baseline = jnp.sum(output.astype(jnp.float32) * doutput, axis=-1).mT
        dsink = -jnp.sum(jnp.exp(sink[:, None] - top) / mass * baseline, axis=(0, 2))
    return dqkv, None, dsink


_attend = with_backward_pass(_forward, _backward, static_argnums=(3, 4, 5))


def _call(run: Any, *operands: Any) -> Any:
    # Its table of tuned tiles has few shapes, and warns of every other.
    with posing_as_the_default(), tokamax.config.ignore_autotuning_cache(True):
        return without_types(run, *operands)


def _options(span: Span, scale: float, is_causal: bool) -> dict[str, Any]:
    # The backward pass skips the blocks above the diagonal only if it is told so, without an end.
    ends = {"is_causal": True} if is_causal else {"k_end": span.stop[:, None]}
    return {"mask": tokamax_mask(k_start=span.first[:, None], **ends), "logits_scale": scale}
