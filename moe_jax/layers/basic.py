"""Projections and norms that keep float32 where it matters."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from moe_jax.errors import require
from moe_jax.kernels.products import project
from moe_jax.kernels.tags import tag
from moe_jax.layers.adapter import Adapter
from moe_jax.sharding import Axes, Cut, Layout, ShardedModule, new_weight
from moe_jax.sharding.weights import Cuts


def init_matrix(
    shape: tuple[int, ...],
    cuts: Cuts | None = None,
    *,
    param_dtype: DTypeLike,
    axes: Axes | None,
    rngs: nnx.Rngs,
    exact: bool = False,
) -> nnx.Param:
    """Normal, with a variance of one over the fan-in, which is the last axis but one.

    Without `cuts`, only fully sharded data parallelism splits it.
    """
    cuts, deviation = cuts or (Cut("fsdp", shape[-2]), None), shape[-2] ** -0.5
    return new_weight(
        rngs.params(), shape, deviation, cuts, param_dtype=param_dtype, axes=axes, exact=exact
    )


def init_sink(num_heads: int, cut: Cut, axes: Axes | None) -> nnx.Param:
    return new_weight(None, (num_heads,), 0, (cut,), param_dtype=jnp.float32, axes=axes, exact=True)


def model_cut(d_model: int) -> Cut:
    return Cut("fsdp", d_model, "d_model")


def layer_input(
    x: ArrayLike, d_model: int, dtype: DTypeLike | None = None
) -> Float[Array, "batch seq d_model"]:
    x = x.astype(dtype or x.dtype) if isinstance(x, jax.Array) else jnp.asarray(x, dtype)
    require(
        x.ndim == 3 and x.shape[-1] == d_model and x.size,
        f"x must be [batch, seq, {d_model}] with at least one token, got {x.shape}",
    )
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be floating-point, got {x.dtype}")
    return x


def rms(x: Array, eps: float | Array) -> Array:
    """`x` over its root mean square, in float32."""
    x = x.astype(jnp.float32)
    return x * inverse_rms(x, eps)


def inverse_rms(x: Float[Array, "*tokens d"], eps: float | Array) -> Float[Array, "*tokens 1"]:
    x = x.astype(jnp.float32)
    return lax.rsqrt(tag(jnp.mean(x * x, axis=-1, keepdims=True), "norms") + eps)


class Linear(ShardedModule):
    """Computes in the dtype of its input."""

    def __init__(
        self,
        d_in: int,
        d_out: int,
        cuts: Cuts | None = None,
        *,
        bias: bool = False,
        param_dtype: DTypeLike,
        axes: Axes | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = init_matrix(
            (d_in, d_out), cuts, param_dtype=param_dtype, axes=axes, rngs=rngs
        )
        self.bias = (
            new_weight(
                None,
                (d_out,),
                0,
                self.kernel.cuts[1:],
                param_dtype=param_dtype,
                axes=axes,
                exact=True,
            )
            if bias
            else None
        )
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        return tag(self._add_bias(self._product(x)).astype(x.dtype), "projections")

    def in_float32(self, x: Float[Array, "*tokens d_in"]) -> Float[Array, "*tokens d_out"]:
        """The result before it is rounded."""
        return tag(self._add_bias(self._product(x)), "projections")

    def reduce(
        self, x: Float[Array, "batch seq own_inputs"], layout: Layout
    ) -> Float[Array, "batch own d_out"]:
        """For an input that tensor parallelism splits: from gathered tokens to a device's own."""
        if not layout.tensor:
            return self(x)
        y = layout.scatter_tokens(self._product(x).astype(x.dtype))
        return tag(self._add_bias(y).astype(x.dtype), "projections")

    def matrix(self) -> Float[Array, "d_in d_out"]:
        return self.kernel[...] if self.adapter is None else self.adapter.merged(self.kernel[...])

    def _product(self, x: Array) -> Array:
        y = project(x, self.kernel[...])
        return y if self.adapter is None else y + self.adapter(x)

    def _add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, *, eps: float, param_dtype: DTypeLike) -> None:
        self.gain = nnx.Param(jnp.ones(width, param_dtype))
        self.eps = eps

    def __call__(
        self, x: Float[Array, "*tokens width"], factor: Float[Array, "*tokens 1"] | float = 1.0
    ) -> Float[Array, "*tokens width"]:
        """The norm of `factor * x`. A positive factor matters only beside `eps`."""
        return (rms(x, self.eps / factor**2) * self.gain[...]).astype(x.dtype)
