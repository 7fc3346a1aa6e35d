"""Loops over chunks of queries and blocks of keys, which attention and the indexer share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import require
from moe_jax.kernels.autodiff import forward_mode_only
from moe_jax.kernels.common import ceil_div, pad_axis
from moe_jax.kernels.devices import by_token, device_class, widened_for_loop
from moe_jax.manual_axes import vary_like

Carry = TypeVar("Carry")

MASKED = -1e30
"""A logit that gets no mass. Minus infinity would give NaN in a row without keys."""


class Span(NamedTuple):
    """Each query sees the keys from `first` up to, but without, `stop`. Both are [batch, seq].

    With `t` the query's index, causal attention is `Span(0, t + 1)`, a window of `w` has
    `first = t + 1 - w`, and in a packed row `first` is where the query's document starts.
    """

    first: Int[Array, "batch seq"]
    stop: Int[Array, "batch seq"]

    def within(self, num_keys: int, shape: tuple[int, ...]) -> "Span":
        """Checked, cut to the keys that exist, and broadcast to the queries' [batch, seq]."""
        for name, bound in zip(self._fields, map(jnp.asarray, self), strict=True):
            sizes = zip(bound.shape[::-1], shape[::-1], strict=False)
            require(
                jnp.issubdtype(bound.dtype, jnp.integer)
                and bound.ndim <= len(shape)
                and all(size in (1, wanted) for size, wanted in sizes),
                f"span.{name} must be integers of shape {shape}, got {bound.dtype}{bound.shape}",
            )
        bounds = (jnp.clip(jnp.asarray(x, jnp.int32), 0, num_keys) for x in self)
        return Span(*(jnp.broadcast_to(x, shape) for x in bounds))

    def mask(self, start: Array | int, size: int) -> Bool[Array, "batch seq size"]:
        keys = start + jnp.arange(size)
        return (self.first[..., None] <= keys) & (keys < self.stop[..., None])

    def over_blocks(self, size: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `body(start, carry)` over only those blocks of keys that some query sees."""
        sees_any = self.first < self.stop
        first = jnp.min(self.first, where=sees_any, initial=jnp.iinfo(jnp.int32).max)
        stop = jnp.max(self.stop, where=sees_any, initial=0)
        carry = vary_like(carry, self)
        bounds = first // size, -(-stop // size)
        return forward_mode_only(lax.fori_loop(*bounds, lambda i, c: body(i * size, c), carry))


class Masked(NamedTuple):
    """Like a `Span`, where a query sees only some of the keys in it."""

    span: Span
    sees: Bool[Array, "batch seq keys"]

    def mask(self, start: Array | int, size: int) -> Bool[Array, "batch seq size"]:
        return lax.dynamic_slice_in_dim(self.sees, start, size, axis=2)

    def over_blocks(self, size: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return self.span.over_blocks(size, body, carry)


class RunningSoftmax(NamedTuple):
    """FlashAttention's online softmax, which takes its keys a block at a time.

    A block in which a query sees nothing leaves its state as it was, bit for bit.
    """

    total: Float[Array, "*queries d"]
    """The values, weighted by `exp(logit - top)`."""
    top: Float[Array, "*queries 1"]
    mass: Float[Array, "*queries 1"]

    def add(self, logits: Array, mix_values: Callable[[Array], Array]) -> "RunningSoftmax":
        top = jnp.maximum(self.top, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - top), jnp.exp(self.top - top)
        mass = decay * self.mass + weights.sum(-1, keepdims=True)
        return RunningSoftmax(decay * self.total + mix_values(weights), top, mass)

    @property
    def output(self) -> Float[Array, "*queries d"]:
        return self.total / jnp.maximum(self.mass, 1e-30)

    @property
    def log_mass(self) -> Float[Array, "*queries 1"]:
        return self.top + jnp.log(jnp.maximum(self.mass, 1e-30))


def find_baseline(output: Float[Array, "*queries d"], doutput: Array) -> Float[Array, "*queries"]:
    """The mean of the probabilities' gradients, which the softmax subtracts from each."""
    return by_token(lambda y, dy: jnp.sum(y.astype(jnp.float32) * dy, axis=-1), output, doutput)


def even_chunk(length: int, at_most: int) -> int:
    """A chunk size that leaves little padding."""
    return ceil_div(length, ceil_div(length, max(at_most, 1)))


def over_chunks(
    body: Callable[[Carry, Array, Any], tuple[Carry, Any]], carry: Carry, queries: Any, size: int
) -> tuple[Carry, Any]:
    """Scans `body(carry, start, chunk)` along axis 1, and joins its outputs along that axis.

    The last chunk is padded with zeros, so a zero must mean "sees nothing".
    """
    length = jax.tree.leaves(queries)[0].shape[1]
    count = ceil_div(length, size)
    if count == 1:
        return body(carry, jnp.int32(0), queries)
    queries = jax.tree.map(lambda x: pad_axis(x, 1, count * size), queries)
    dtypes = []

    def step(carry: Carry, start: Array) -> tuple[Carry, Any]:
        chunk = jax.tree.map(lambda x: slice_rows(x, start, size), queries)
        carry, outputs = body(carry, start, chunk)
        dtypes.append(jax.tree.map(lambda x: x.dtype, outputs))
        return carry, jax.tree.map(widened_for_loop, outputs)

    def join(x: Array, dtype: Any) -> Array:
        x = x.astype(dtype).swapaxes(0, 1)
        return x.reshape(len(x), count * size, *x.shape[3:])[:, :length]

    if device_class() != "cpu":
        # Or JAX hoists the body's broadcast constants, which each chunk then reads from memory.
        step = jax.checkpoint(step, prevent_cse=False)
    carry = vary_like(carry, queries)
    carry, outputs = lax.scan(step, carry, jnp.arange(count, dtype=jnp.int32) * size)
    return carry, jax.tree.map(join, outputs, dtypes[-1])


def slice_rows(x: Array, start: Array, size: int, axis: int = 1) -> Array:
    # The barrier stops XLA from hoisting a float32 copy of a bfloat16 `x` out of the loop.
    x, start = lax.optimization_barrier((x, start))
    return lax.dynamic_slice_in_dim(x, start, size, axis)


def add_rows(total: Array, start: Array, rows: Array, axis: int = 1) -> Array:
    old = lax.dynamic_slice_in_dim(total, start, rows.shape[axis], axis)
    return lax.dynamic_update_slice_in_dim(total, old + rows, start, axis)


def chunk_budget() -> int:
    """Elements of a chunk's largest temporary: a CPU wants it in cache, others want it big."""
    return 2**20 if device_class() == "cpu" else 2**26
