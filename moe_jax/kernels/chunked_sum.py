"""A scalar sum over chunks of tokens whose gradient is found in the same pass.

The backward pass then only scales it, and need not compute any chunk again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from moe_jax._compat import standard_promotion
from moe_jax.kernels.devices import widened_for_loop


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_over_chunks(
    term: Callable[..., Array], table: Array, chunks: Float[Array, "chunks *rest"], labels: Any
) -> Float[Array, ""]:
    """Of `term(table, chunks[i], labels[i])`. The labels have no gradient."""
    return lax.map(lambda own: term(table, *own), (chunks, labels)).sum()


@standard_promotion()
def _jvp(term: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    table, *chunks_and_labels = primals
    is_live = [not isinstance(tangent, SymbolicZero) for tangent in tangents[:2]]

    def add_chunk(dtable: Any, own: Any) -> Any:
        value, (more, dchunk) = jax.value_and_grad(term, (0, 1))(table, *own)
        return dtable + more if is_live[0] else None, (value, widened_for_loop(dchunk))

    zeros = jnp.zeros_like(table, jnp.float32) if is_live[0] else None
    dtable, (values, dchunks) = lax.scan(add_chunk, zeros, chunks_and_labels)
    pairs: Any = zip((dtable, dchunks), tangents, is_live, strict=False)
    changes = [(d.astype(jnp.float32) * tangent).sum() for d, tangent, live in pairs if live]
    return values.sum(), sum(changes, jnp.zeros_like(values[0]))


sum_over_chunks.defjvp(_jvp, symbolic_zeros=True)
