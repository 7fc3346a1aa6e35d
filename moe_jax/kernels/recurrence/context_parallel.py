"""The recurrence over a sequence whose pieces lie on several devices, which pass only states.

A piece maps the state before it to the one after by `transition @ state + written`. All pieces
find those two at once, and each then composes the ones before it.
"""

from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.common import Implementation, pad_axis
from moe_jax.kernels.recurrence.api import checked_tokens, recur, state_shape
from moe_jax.kernels.recurrence.decay import exactly
from moe_jax.kernels.recurrence.reference import State, Tokens
from moe_jax.manual_axes import vary_like


class Pieces(Protocol):
    """A sequence in `count` equal pieces, of which a device holds `per_device`, in any order."""

    @property
    def count(self) -> int: ...
    @property
    def per_device(self) -> int: ...
    def gather(self, x: Array) -> Array: ...
    def take(self, rows: Array) -> Array: ...


def recurrence_in_pieces(
    pieces: Pieces,
    queries: Float[Array, "batch own key_heads d_key"],
    keys: Float[Array, "batch own key_heads d_key"],
    values: Float[Array, "batch own heads d_value"],
    log_decay: Float[Array, "batch own heads *d_key"],
    beta: Float[Array, "batch own heads"] | None = None,
    *,
    real: Bool[Array, "batch own"] | None = None,
    reset: Bool[Array, "batch own"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "batch own heads d_value"]:
    """The outputs of `linear_recurrence` for this device's tokens, from an empty state."""
    tokens = checked_tokens(queries, keys, values, log_decay, beta, real, reset)
    if pieces.count == 1:
        return recur(tokens, None, implementation)[0]
    as_rows = jax.tree.map(
        lambda x: x.reshape(len(x) * pieces.per_device, -1, *x.shape[2:]), tokens
    )
    run = _relay if is_batch_invariant() else _with_delta_rule if beta is not None else _with_decay
    return run(pieces, as_rows, implementation).astype(values.dtype).reshape(values.shape)


def _with_delta_rule(pieces: Pieces, tokens: Tokens, implementation: Any) -> Array:
    """A state's columns do not mix. More of them, which start as the identity and are given no
    values, end as the transition, and their outputs are what each token reads of the first state.
    """
    batch, heads, d_key, d_value = state_shape(tokens)
    wider = tokens._replace(values=pad_axis(tokens.values, 3, d_value + d_key))
    identity = jnp.eye(d_key, d_value + d_key, d_value)
    ends = recur(wider, jnp.broadcast_to(identity, (batch, heads, *identity.shape)), implementation)
    (outputs, reads), (written, transition) = (jnp.split(x, [d_value], -1) for x in ends)
    first = _first_states(pieces, exactly, transition, written)
    return outputs + jnp.einsum("bshk,bhkv->bshv", reads, first)


def _with_decay(pieces: Pieces, tokens: Tokens, implementation: Any) -> Array:
    """The transition is diagonal."""
    outputs, written = recur(tokens, None, implementation)
    decay = jnp.exp(jnp.cumsum(tokens.log_decay, axis=1))
    first = _first_states(pieces, jnp.multiply, decay[:, -1, :, :, None], written)
    by_group = partial(jnp.reshape, shape=(len(first), tokens.keys.shape[2], -1, *first.shape[2:]))
    if decay.shape[-1] == 1:
        read = jnp.einsum("bshk,bhgkv->bshgv", tokens.queries, by_group(first))
        return outputs + decay * read.reshape(outputs.shape)
    reads = decay * jnp.repeat(tokens.queries, decay.shape[2] // tokens.queries.shape[2], axis=2)
    return outputs + jnp.einsum("bshk,bhkv->bshv", reads, first)


def _first_states(pieces: Pieces, apply: Any, transition: Array, written: State) -> State:
    def step(state: State, piece: tuple[Array, State]) -> tuple[State, State]:
        return apply(piece[0], state) + piece[1], state

    effects = _of_all_pieces(pieces, transition), _of_all_pieces(pieces, written)
    empty = vary_like(jnp.zeros(effects[1].shape[1:], jnp.float32), effects)
    return _of_own_pieces(pieces, lax.scan(step, empty, effects)[1])


def _relay(pieces: Pieces, tokens: Tokens, implementation: Any) -> Array:
    """For batch invariance, which must round as one device does. Each turn, one more piece starts
    from its true state."""

    def turn(first: State, _: None) -> tuple[State, None]:
        last = _of_all_pieces(pieces, recur(tokens, first, implementation)[1])
        return _of_own_pieces(pieces, jnp.concatenate([jnp.zeros_like(last[:1]), last[:-1]])), None

    empty = vary_like(jnp.zeros(state_shape(tokens), jnp.float32), tokens)
    return recur(tokens, lax.scan(turn, empty, length=pieces.count - 1)[0], implementation)[0]


def _of_all_pieces(
    pieces: Pieces, x: Float[Array, "own *rest"]
) -> Float[Array, "count batch *rest"]:
    return pieces.gather(x.reshape(-1, pieces.per_device, *x.shape[1:])).swapaxes(0, 1)


def _of_own_pieces(
    pieces: Pieces, x: Float[Array, "count batch *rest"]
) -> Float[Array, "own *rest"]:
    return lax.collapse(pieces.take(x.swapaxes(0, 1)), 0, 2)
