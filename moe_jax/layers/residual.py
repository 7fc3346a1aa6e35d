"""How a sublayer reads from the residual and writes back: plainly, or by hyper-connections.

Hyper-connections keep several residual streams and mix them with a doubly stochastic
matrix (Xie et al. 2025, arXiv:2512.24880).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import require_integers, require_numbers
from moe_jax.layers.basic import init_matrix, rms
from moe_jax.sharding import Axes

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
    def __call__(self, x: Array) -> tuple[Array, Write]:
        """The sublayer's input, and a function from its output to the next residual."""
        return x, lambda y: x + y


class _StreamGates(nnx.Module):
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

    def _logits(self, streams: Streams) -> Float[Array, "logits tokens"]:
        """Tokens come last, so that the many small operations on them vectorise."""
        flat = rms(streams.reshape(-1, self.kernel.shape[0]), self.norm_eps)
        y = jnp.matmul(flat, self.kernel[...], precision=lax.Precision.HIGHEST)
        scale = jnp.concatenate([jnp.full(n, self.scale[i]) for i, n in enumerate(self.sizes)])
        return (y * scale + self.base[...]).T

    def _read(self, streams: Streams, logits: Array) -> Array:
        shares = _per_token(jax.nn.sigmoid(logits) + self.config.eps, streams)
        return _weighted_sum(shares, streams).astype(streams.dtype)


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

    def __call__(self, streams: Streams) -> Float[Array, "batch seq d_model"]:
        return self._read(streams, self._logits(streams))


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

    def __call__(self, streams: Streams) -> tuple[Float[Array, "batch seq d_model"], Write]:
        """The sublayer's input, and a function from its output to the next streams."""
        n = self.config.streams
        read, write, mixing = jnp.split(self._logits(streams), [n, 2 * n])
        gains = _per_token(2 * jax.nn.sigmoid(write), streams)
        mixing = _per_token(self._sinkhorn(mixing.reshape(n, n, -1)), streams)

        def write_back(y: Array) -> Streams:
            mixed = [
                gains[:, :, j, None] * y + _weighted_sum(mixing[..., j], streams) for j in range(n)
            ]
            return jnp.stack(mixed, axis=2).astype(streams.dtype)

        return self._read(streams, read), write_back

    def _sinkhorn(self, logits: Float[Array, "n n tokens"]) -> Float[Array, "n n tokens"]:
        def normalize(matrix: Array, axis: int) -> Array:
            return matrix / jnp.expand_dims(
                sum(jnp.unstack(matrix, axis=axis)) + self.config.eps, axis
            )

        matrix = normalize(jax.nn.softmax(logits, axis=1) + self.config.eps, 0)
        return lax.fori_loop(
            1, self.config.sinkhorn_iterations, lambda _, m: normalize(normalize(m, 1), 0), matrix
        )


def _per_token(values: Float[Array, "*n tokens"], streams: Streams) -> Float[Array, "batch seq *n"]:
    return jnp.moveaxis(values, -1, 0).reshape(*streams.shape[:2], *values.shape[:-1])


def _weighted_sum(weights: Float[Array, "batch seq n"], streams: Streams) -> Array:
    terms = [
        weights[:, :, i, None] * stream for i, stream in enumerate(jnp.unstack(streams, axis=2))
    ]
    return sum(terms[1:], terms[0])
