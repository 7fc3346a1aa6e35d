"""What every implementation of sparse attention takes, and the gradient that joins its passes."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.autodiff import with_backward_pass
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.support import Support
from moe_jax.kernels.tags import tag

PerHead = Float[Array, "batch seq heads"]


class Operands(NamedTuple):
    queries: Float[Array, "batch seq heads d"]
    window_kv: Float[Array, "batch window_less_one_and_seq d"] | Any
    """This and `window_lengths` are None without a window."""
    window_lengths: Int[Array, "batch seq"] | Any
    sink: Float[Array, " heads"]
    entries: Float[Array, "batch entries d"] | None
    support: Support | None

    @property
    def window(self) -> int:
        if self.window_kv is None:
            return 0
        return self.window_kv.shape[1] - self.queries.shape[1] + 1

    def with_window(self) -> "Operands":
        """For code that needs a window: one that shows no query anything."""
        if self.window:
            return self
        one_head = self.queries[:, :, 0]
        lengths = jnp.zeros_like(one_head[..., 0], jnp.int32)
        return self._replace(window_kv=jnp.zeros_like(one_head), window_lengths=lengths)

    @property
    def window_span(self) -> Span:
        """In rows of `window_kv`."""
        stop = jnp.arange(self.queries.shape[1], dtype=jnp.int32) + self.window
        return Span(stop - self.window_lengths, jnp.broadcast_to(stop, self.window_lengths.shape))


class Attended(NamedTuple):
    output: Float[Array, "batch seq heads d"]
    log_mass: PerHead
    local_log_mass: PerHead
    """Of the window and the sink alone."""


class Gradients(NamedTuple):
    queries: Array
    window_kv: Array | None
    """This and `entries` may be float32, and padded."""
    entries: Array | None
    baseline: PerHead
    """As `find_baseline` gives it."""


class Passes(Protocol):
    def forward(self, operands: Operands, scale: float) -> Attended: ...

    def backward(
        self, operands: Operands, attended: Attended, doutput: Array, scale: float
    ) -> Gradients:
        """Recomputes the probabilities from the log-sum-exp."""
        ...


def _forward(operands: Operands, scale: float, passes: Passes) -> tuple[Any, Any]:
    attended = tag(passes.forward(operands, scale), "attention")
    return (attended.output, attended.local_log_mass), (operands, attended)


def _backward(scale: float, passes: Passes, residuals: Any, cotangents: Any) -> tuple[Any]:
    operands, attended = residuals
    found = passes.backward(operands, attended, cotangents[0], scale)
    dsink = -jnp.sum(jnp.exp(operands.sink - attended.log_mass) * found.baseline, axis=(0, 1))
    dwindow, dentries = jax.tree.map(
        lambda d, x: d[:, : x.shape[1]].astype(x.dtype),
        (found.window_kv, found.entries),
        (operands.window_kv, operands.entries),
    )
    nothing: Any = None
    return (Operands(found.queries, dwindow, nothing, dsink, dentries, nothing),)


attend = with_backward_pass(_forward, _backward, static_argnums=(1, 2))
