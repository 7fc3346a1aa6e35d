"""How a sublayer reads from the residual and writes back: plainly, or by hyper-connections.

Manifold-constrained hyper-connections (mHC) keep several residual streams and mix them with a
doubly stochastic matrix (Xie et al. 2025, arXiv:2512.24880).

Where streams are equal, as in the first layer, most gates have almost no gradient. Computed
plainly it is rounding noise, which Adam turns into steps that differ from mesh to mesh. So
each weighted sum is split into its total weight, whose effect is known in closed form, and
the streams' differences.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from moe_jax._compat import standard_promotion
from moe_jax.errors import require_choice, require_integers, require_numbers
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.fusion import materialized
from moe_jax.kernels.matmuls import exact_project
from moe_jax.kernels.tags import tag
from moe_jax.layers.layer import Init
from moe_jax.layers.linear import RMSNorm, inverse_rms
from moe_jax.sharding import ShardedModule

Streams = Float[Array, "batch seq streams d_model"]
Write = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HyperConfig:
    """mHC: the residual becomes [batch, seq, streams, d_model]."""

    streams: int = 4
    sinkhorn_iterations: int = 20
    eps: float = 1e-6
    mixing: bool = True
    """Whether the streams are mixed. If not, each keeps itself, as in Hy4."""
    write_scale: float = 2.0
    """The most by which a sublayer's output is multiplied."""
    head: Literal["learned", "mean"] = "learned"
    """How the streams become one before the last norm."""

    def __post_init__(self) -> None:
        require_integers(self, "streams", "sinkhorn_iterations")
        require_numbers(self, "eps", zero=True)
        require_numbers(self, "write_scale")
        require_choice("head", self.head, ("learned", "mean"))


class Residual(nnx.Module):
    def __call__(self, x: Array, norm: RMSNorm) -> tuple[Array, Write]:
        """The sublayer's normed input, and a function from its output to the next residual."""
        return norm(x), Partial(jnp.add, x)


class _StreamGates(ShardedModule):
    """Per-token logits, in parts that each have a learned scale."""

    def __init__(
        self, d_model: int, config: HyperConfig, *, dtype: Any = None, **options: Any
    ) -> None:
        init = Init(**options).in_float32
        self.config, self.dtype, self.norm_eps = config, dtype, init.norm_eps
        self.sizes = tuple(map(len, base := self._base(config.streams)))
        self.kernel = init.matrix((config.streams * d_model, sum(self.sizes)), exact=True)
        self.base = nnx.Param(jnp.concatenate(base).astype(jnp.float32))
        self.scale = nnx.Param(jnp.full(len(base), 0.01, jnp.float32))

    def _base(self, streams: int) -> list[Array]:
        return [jnp.zeros(streams)]

    @jax.named_scope("hyper_connection")
    def _logits(self, streams: Streams) -> Float[Array, "logits tokens"]:
        """Tokens come last, so that the many small operations on them vectorise."""
        flat = streams.reshape(-1, self.kernel.shape[0])
        # Normed after the product, the streams need no float32 copy.
        y = tag(exact_project(flat, self.kernel[...]), "routing") * inverse_rms(flat, self.norm_eps)
        scale = jnp.concatenate([jnp.full(n, self.scale[i]) for i, n in enumerate(self.sizes)])
        return materialized((y * scale + self.base[...]).T)

    def _shares(self, logits: Array) -> Array:
        return jax.nn.sigmoid(logits) + self.config.eps

    @jax.named_scope("hyper_connection")
    def _read(self, streams: Streams, logits: Array, norm: RMSNorm | None) -> Array:
        return read_streams(streams, self._shares(logits), norm).astype(self.dtype or streams.dtype)


def read_streams(streams: Streams, shares: Float[Array, "n tokens"], norm: RMSNorm | None) -> Array:
    """Their weighted sum, normed, in float32."""
    total = jnp.maximum(sum(jnp.unstack(shares)), 1e-15)[None]
    shares, total = _per_token(shares / total, streams), _per_token(total, streams)
    mean = materialized(_weighted_sum(shares, 1.0, streams))
    return materialized(mean * total if norm is None else norm(mean, total))


class HyperHead(_StreamGates):
    """Collapses mHC's [batch, seq, streams, d_model] into one stream. Options are `Layer`'s."""

    @standard_promotion()
    @jax.jit
    def __call__(
        self, streams: Streams, norm: RMSNorm | None = None
    ) -> Float[Array, "batch seq d_model"]:
        streams = materialized(streams)
        return self._read(streams, self._logits(streams), norm)


class MeanHead(nnx.Module):
    """A `HyperHead` without weights."""

    def __call__(self, streams: Streams, norm: RMSNorm) -> Float[Array, "batch seq d_model"]:
        return norm(streams.astype(jnp.float32).mean(2)).astype(streams.dtype)


class HyperConnection(_StreamGates):
    """mHC around a sublayer: `h, write = connection(streams)`, then `streams = write(f(h))`.

    `streams` is [batch, seq, streams, d_model], and `h` [batch, seq, d_model]. The options are
    `Layer`'s; the gates are always float32.
    """

    def _base(self, streams: int) -> list[Array]:
        # The mixing starts near the identity, as a plain residual is.
        mixing = [4 * jnp.eye(streams).ravel()] * self.config.mixing
        return [jnp.zeros(streams), jnp.zeros(streams), *mixing]

    @standard_promotion()
    def __call__(
        self, streams: Streams, norm: RMSNorm | None = None
    ) -> tuple[Float[Array, "batch seq d_model"], Write]:
        """The sublayer's normed input, and a function from its output to the next streams."""
        streams = materialized(streams)
        h, weights = self._gates(streams, norm)
        return h, Partial(_write if self.config.mixing else _add, *weights, streams)

    @jax.jit  # Traced and differentiated once, for all sublayers.
    def _gates(self, streams: Streams, norm: RMSNorm | None) -> tuple[Array, tuple[Array, ...]]:
        n = self.config.streams
        read, write, mixing = jnp.split(self._logits(streams), [n, 2 * n])
        gains = _per_token(self.config.write_scale * jax.nn.sigmoid(write), streams)
        if not self.config.mixing:
            return self._read(streams, read, norm), (gains + self.config.eps,)
        mixing, totals = (_per_token(x, streams) for x in self._sinkhorn(mixing.reshape(n, n, -1)))
        return self._read(streams, read, norm), (gains, mixing, totals)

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
        step: Any = normalize_columns_then_rows
        if not unroll:  # Or the loop would stack each intermediate, by kernels of its own.
            step = jax.checkpoint(step, prevent_cse=False)
        matrix = lax.fori_loop(*bounds, step, matrix, unroll=unroll)
        columns = total(matrix, 0)
        return matrix / columns, 1 - eps / columns[0]


@standard_promotion()
@jax.jit
@jax.named_scope("hyper_connection")
def _write(gains: Array, mixing: Array, totals: Array, streams: Streams, y: Array) -> Streams:
    y = materialized(y)
    mixed = [
        gains[:, :, j, None] * y + _weighted_sum(mixing[..., j], totals[..., j, None], streams)
        for j in range(streams.shape[2])
    ]
    return materialized(jnp.stack(mixed, axis=2).astype(streams.dtype))


@standard_promotion()
@jax.named_scope("hyper_connection")
def _add(gains: Array, streams: Streams, y: Array) -> Streams:
    return (streams + gains[..., None] * y[:, :, None]).astype(streams.dtype)


def _per_token(values: Float[Array, "*n tokens"], streams: Streams) -> Float[Array, "batch seq *n"]:
    shape = *streams.shape[:2], *values.shape[:-1]
    return materialized(jnp.moveaxis(values, -1, 0).reshape(shape))


def _weighted_sum(weights: Float[Array, "batch seq n"], total: Any, streams: Streams) -> Array:
    """`total` is the sum of the weights."""
    first, *others = jnp.unstack(streams.astype(jnp.float32), axis=2)
    differences = (weights[:, :, i, None] * (x - first) for i, x in enumerate(others, 1))
    return sum(differences, total * first)
