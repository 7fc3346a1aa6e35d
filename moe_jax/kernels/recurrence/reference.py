"""The recurrence token by token. It defines the operation, and is also the decoding step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

State = Float[Array, "batch heads d_key d_value"]


class Tokens(NamedTuple):
    """A token of zeros leaves the state as it is."""

    queries: Float[Array, "batch seq key_heads d_key"]
    keys: Float[Array, "batch seq key_heads d_key"]
    values: Float[Array, "batch seq heads d_value"]
    log_decay: Float[Array, "batch seq heads one_or_d_key"]
    beta: Float[Array, "batch seq heads 1"] | None


def recur(tokens: Tokens, state: State) -> tuple[Float[Array, "batch seq heads d_value"], State]:
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1).astype(jnp.float32), tokens)
    state, outputs = lax.scan(_step, state, by_time)
    return outputs.swapaxes(0, 1).astype(tokens.values.dtype), state


def _step(state: State, token: Tokens) -> tuple[State, Array]:
    # Sums, not matmuls: as fast for one vector, and an accelerator does not round the state.
    group = state.shape[1] // token.keys.shape[1]
    query, key = (jnp.repeat(x, group, axis=1)[..., None] for x in (token.queries, token.keys))
    state, value = state * jnp.exp(token.log_decay)[..., None], token.values
    if token.beta is not None:
        value = token.beta * (value - (key * state).sum(-2))
    state += key * value[..., None, :]
    return state, (query * state).sum(-2)
