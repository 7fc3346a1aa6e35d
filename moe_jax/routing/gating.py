"""The product that gives a router its logits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.documents import Documents, checked_segment_ids, find_documents
from moe_jax.kernels.products import exact_project
from moe_jax.routing.config import RouterConfig
from moe_jax.routing.noise import Stream, token_uniform


def router_logits(
    x: Float[Array, "batch seq d_model"],
    kernel: Float[Array, "d_model experts"],
    config: RouterConfig,
    *,
    segment_ids: Int[Array, "batch seq"] | None = None,
    key: Array | None = None,
    train: bool = True,
) -> Float[Array, "batch seq experts"]:
    """`x @ kernel` in `config.gate_dtype`, with jitter in training."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    documents = find_documents(checked_segment_ids(segment_ids, x.shape[:2]), x.shape[:2])
    return gate(x, kernel, config, documents, key, train)


def gate(
    x: Array,
    kernel: Array,
    config: RouterConfig,
    documents: Documents,
    key: Array | None,
    train: bool,
) -> Array:
    input_dtype = x.dtype
    if train and config.jitter:
        x *= 1 + config.jitter * (2 * token_uniform(key, documents, Stream.JITTER, x.shape[-1]) - 1)
    if config.gate_dtype == "input":
        return x.astype(input_dtype) @ kernel.astype(input_dtype)
    if config.gate_dtype == "float32":
        return exact_project(x, kernel.astype(jnp.float32))
    wide = jax.dtypes.canonicalize_dtype("float64" if config.gate_dtype == "float64" else "float32")
    return _product_in(config.gate_dtype, x.astype(wide), kernel.astype(wide))


def _exact_product(x: Array, kernel: Array) -> Array:
    # By default, accelerators round float32 operands to 8 or 11 bits.
    return jnp.matmul(x, kernel, precision=lax.Precision.HIGHEST)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product_in(dtype: str, x: Array, kernel: Array) -> Array:
    if dtype == "float64":
        with jax.enable_x64(True):
            return (x.astype(jnp.float64) @ kernel.astype(jnp.float64)).astype(x.dtype)
    (x, x_scale), (kernel, kernel_scale) = _quantize(x, -1), _quantize(kernel, 0)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32) * x_scale * kernel_scale


@_product_in.defjvp
def _straight_through(
    dtype: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _product_in(dtype, *primals), jax.jvp(_exact_product, primals, tangents)[1]


def _quantize(x: Array, axis: int) -> tuple[Array, Array]:
    """A scale per token or per expert: one per tensor would tie a token to its batch."""
    largest = float(jnp.finfo(jnp.float8_e4m3fn).max)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-30) / largest
    return (x / scale).astype(jnp.float8_e4m3fn), scale
