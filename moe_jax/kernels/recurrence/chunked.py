"""The recurrence a chunk of tokens at a time, in matmuls (arXiv:2412.06464, section 3.3).

Within a chunk the tokens attend to each other, and only the state passes between chunks.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.chunks import chunk_budget, even_chunk
from moe_jax.kernels.common import ceil_div, pad_axis
from moe_jax.kernels.devices import device_class, widened_for_loop
from moe_jax.kernels.recurrence.decay import ChannelDecay, HeadDecay, exactly, halvings
from moe_jax.kernels.recurrence.reference import State, Tokens


def chunk_size() -> int:
    """Longer chunks take fewer steps, and more arithmetic for each token."""
    return 32 if device_class() == "cpu" else 64


def recur(tokens: Tokens, state: State) -> tuple[Float[Array, "batch seq heads d_value"], State]:
    """Chunks are taken a block at a time. The backward pass keeps a state for each block."""
    (batch, heads, d_key, d_value), (_, length, key_heads, _) = state.shape, tokens.keys.shape
    size = min(chunk_size(), 2 ** math.ceil(math.log2(max(length, 2))))
    chunks, elements = ceil_div(length, size), 2 * batch * heads * (size + d_key) * (size + d_value)
    per_block = even_chunk(chunks, chunk_budget() // elements)
    blocks = ceil_div(chunks, per_block)

    def cut(x: Array) -> Array:
        x = pad_axis(widened_for_loop(x), 1, blocks * per_block * size)
        x = x.reshape(batch, blocks, per_block, size, key_heads, -1, x.shape[3])
        return jnp.moveaxis(x, 0, 2)

    grouped = state.reshape(batch, key_heads, -1, d_key, d_value)
    block = jax.checkpoint(_block, prevent_cse=False)
    grouped, outputs = lax.scan(block, grouped, jax.tree.map(cut, tokens))
    outputs = jnp.moveaxis(outputs, 2, 0).reshape(batch, -1, *tokens.values.shape[2:])
    return outputs[:, :length].astype(tokens.values.dtype), grouped.reshape(state.shape)


def _block(state: Array, tokens: Tokens) -> tuple[Array, Array]:
    """In float32, which an accelerator's matmuls round as they do any other."""
    # [chunks, batch, i, key_heads, g, channels] -> [chunks, batch, key_heads, g, i, channels]
    queries, keys, values, log_decay, beta = jax.tree.map(
        lambda x: jnp.moveaxis(x, 2, 4).astype(jnp.float32), tokens
    )
    decay = (HeadDecay if log_decay.shape[-1] == 1 else ChannelDecay).of(log_decay)
    solve = None
    if beta is not None:
        # What a token writes depends on what the chunk's earlier tokens wrote under its key.
        solve = _unit_lower_inverse(beta * jnp.tril(decay.scores(keys, keys), -1)) * beta.mT

    def step(state: Array, chunk: Any) -> tuple[Array, Any]:
        keys, written, decay, solve = chunk
        if solve is not None:
            written = solve @ (written - decay.read(keys, state))
        return decay.write(keys, written, state), (state, written)

    state, by_chunk = lax.scan(step, state, (keys, values, decay, solve))
    before, written = by_chunk
    outputs = decay.read(queries, before) + decay.scores(queries, keys) @ written
    return state, jnp.moveaxis(outputs.astype(tokens.values.dtype), 4, 2)


@jax.custom_jvp
def _unit_lower_inverse(lower: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """`(I + lower)^-1`, by merging the inverses of diagonal blocks in pairs.

    A Neumann series takes as many matmuls, but its terms grow huge where keys repeat.
    """
    first, *others = halvings(lower.shape[-1])
    inverse = np.eye(len(first), dtype=np.float32) - first * lower
    for pairs in others:
        inverse -= exactly(exactly(inverse, pairs * lower), inverse)
    return inverse


@_unit_lower_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -exactly(exactly(inverse, *tangents), inverse)
