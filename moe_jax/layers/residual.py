"""How a sublayer reads from the residual and writes back: plainly, or by hyper-connections.

Hyper-connections keep several residual streams and mix them with a doubly stochastic
matrix (Xie et al. 2025, arXiv:2512.24880).

Where streams are equal, as in the first layer, most gates have almost no gradient. Computed
plainly it is rounding noise, which Adam turns into steps that differ from mesh to mesh. So
each weighted sum is split into its total weight, whose effect is known in closed form, and
the streams' differences.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import require_integers, require_numbers
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.products import exact_project
from moe_jax.kernels.tags import tag
from moe_jax.layers.basic import RMSNorm, init_matrix, inverse_rms
from moe_jax.sharding import Axes, ShardedModule

Streams = Float[Array, "batch seq streams d_model"]
Write = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HyperConfig:
    streams: int = 4
    sinkhorn_iterations: int = 20
    eps: float = 1e-6

    def __post_init__(self) -> None:
        require_integers(self, "streams", "sinkhorn_iterations")
        require_numbers(self, "eps", zero=True)


class Residual(nnx.Module):
    def __call__(self, x: Array, norm: RMSNorm) -> tuple[Array, Write]:
        """The sublayer's normed input, and a function from its output to the next residual."""
        return norm(x), lambda y: x + y


class _StreamGates(ShardedModule):
    """Per-token logits, in parts that each have a learned scale."""

    def __init__(
        self,
        d_model: int,
        config: HyperConfig,
        base: list[Array],
        norm_eps: float,
        axes: Axes | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.norm_eps, self.sizes = config, norm_eps, tuple(map(len, base))
        shape = config.streams * d_model, sum(self.sizes)
        self.kernel = init_matrix(shape, param_dtype=jnp.float32, axes=axes, rngs=rngs, exact=True)
        self.base = nnx.Param(jnp.concatenate(base).astype(jnp.float32))
        self.scale = nnx.Param(jnp.full(len(base), 0.01, jnp.float32))

    @jax.named_scope("hyper_connection")
    def _logits(self, streams: Streams) -> Float[Array, "logits tokens"]:
        """Tokens come last, so that the many small operations on them vectorise."""
        flat = streams.reshape(-1, self.kernel.shape[0])
        # Normed after the product, the streams need no float32 copy.
        y = tag(exact_project(flat, self.kernel[...]), "routing") * inverse_rms(flat, self.norm_eps)
        scale = jnp.concatenate([jnp.full(n, self.scale[i]) for i, n in enumerate(self.sizes)])
        return (y * scale + self.base[...]).T

    @jax.named_scope("hyper_connection")
    def _read(self, streams: Streams, logits: Array, norm: RMSNorm | None) -> Array:
        shares = jax.nn.sigmoid(logits) + self.config.eps
        total = jnp.maximum(sum(jnp.unstack(shares)), 1e-15)[None]
        shares, total = _per_token(shares / total, streams), _per_token(total, streams)
        mean = _weighted_sum(shares, 1.0, streams)
        return (mean * total if norm is None else norm(mean, total)).astype(streams.dtype)


class HyperHead(_StreamGates):
    """Collapses the streams into one."""

    def __init__(
        self,
        d_model: int,
        config: HyperConfig,
        *,
        norm_eps: float = 1e-6,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(d_model, config, [jnp.zeros(config.streams)], norm_eps, axes, rngs)

    def __call__(
        self, streams: Streams, norm: RMSNorm | None = None
    ) -> Float[Array, "batch seq d_model"]:
        return self._read(streams, self._logits(streams), norm)


class HyperConnection(_StreamGates):
    def __init__(
        self,
        d_model: int,
        config: HyperConfig,
        *,
        norm_eps: float = 1e-6,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        # The mixing starts near the identity, as a plain residual is.
        zeros, mixing = jnp.zeros(config.streams), 4 * jnp.eye(config.streams).ravel()
        super().__init__(d_model, config, [zeros, zeros, mixing], norm_eps, axes, rngs)

    def __call__(
        self, streams: Streams, norm: RMSNorm | None = None
    ) -> tuple[Float[Array, "batch seq d_model"], Write]:
        """The sublayer's normed input, and a function from its output to the next streams."""
        n = self.config.streams
        read, write, mixing = jnp.split(self._logits(streams), [n, 2 * n])
        gains = _per_token(2 * jax.nn.sigmoid(write), streams)
        mixing, totals = (_per_token(x, streams) for x in self._sinkhorn(mixing.reshape(n, n, -1)))

        @jax.named_scope("hyper_connection")
        def write_back(y: Array) -> Streams:
            mixed = [
                gains[:, :, j, None] * y
                + _weighted_sum(mixing[..., j], totals[..., j, None], streams)
                for j in range(n)
            ]
            return jnp.stack(mixed, axis=2).astype(streams.dtype)

        return self._read(streams, read, norm), write_back

    @jax.named_scope("hyper_connection")
    def _sinkhorn(
        self, logits: Float[Array, "n n tokens"]
    ) -> tuple[Array, Float[Array, "n tokens"]]:
        """The mixing matrix, and its columns' sums."""
        eps = self.config.eps

        def total(matrix: Array, axis: int) -> Array:
            return jnp.expand_dims(sum(jnp.unstack(matrix, axis=axis)), axis) + eps

        def normalize_columns_then_rows(_: Array, matrix: Array) -> Array:
            matrix /= total(matrix, 0)
            return matrix / total(matrix, 1)

        matrix = jax.nn.softmax(logits, axis=1) + eps
        # On an accelerator, the loop's own kernels would outnumber these tiny ones.
        bounds, unroll = (1, self.config.sinkhorn_iterations), device_class() != "cpu"
        matrix = lax.fori_loop(*bounds, normalize_columns_then_rows, matrix, unroll=unroll)
        columns = total(matrix, 0)
        return matrix / columns, 1 - eps / columns[0]


def _per_token(values: Float[Array, "*n tokens"], streams: Streams) -> Float[Array, "batch seq *n"]:
    return jnp.moveaxis(values, -1, 0).reshape(*streams.shape[:2], *values.shape[:-1])


def _weighted_sum(weights: Float[Array, "batch seq n"], total: Any, streams: Streams) -> Array:
    """`total` is the sum of the weights."""
    first, *others = jnp.unstack(streams.astype(jnp.float32), axis=2)
    differences = (weights[:, :, i, None] * (x - first) for i, x in enumerate(others, 1))
    return sum(differences, total * first)
