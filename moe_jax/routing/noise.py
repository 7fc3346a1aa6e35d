"""Random draws that belong to a token, so that batching and padding change none."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from moe_jax.documents import Documents
from moe_jax.errors import InputError, require_shape


class Stream(enum.IntEnum):
    JITTER = 0
    SELECTION = 1
    CAPACITY = 2


def row_keys(key: Array, rows: int) -> Key[Array, " rows"]:
    """One key per row. Pass a slice of these to run part of a batch with the same noise."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        require_shape("key", key, (rows,))
        return key
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(rows))


def token_uniform(
    key: Array | None, documents: Documents, stream: Stream, width: int
) -> Float[Array, "batch seq width"]:
    """Uniform on (0, 1), keyed by the row and the number of real tokens before this one."""
    if key is None:
        raise InputError(
            f"this router draws {stream.name.lower()} noise in training: pass key=, or train=False"
        )

    def draw(row_key: Array, position: Array) -> Array:
        token_key = jax.random.fold_in(jax.random.fold_in(row_key, int(stream)), position)
        return jax.random.uniform(token_key, (width,), jnp.float32, minval=2.0**-25)

    over_tokens: Callable[..., Any] = jax.vmap(jax.vmap(draw, (None, 0)))
    return over_tokens(row_keys(key, len(documents.real)), documents.real_before)


def gumbel(uniform: Array) -> Array:
    return -jnp.log(-jnp.log(uniform))
