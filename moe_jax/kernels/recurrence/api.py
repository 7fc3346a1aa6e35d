"""The public function."""

import re
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from moe_jax.errors import require, require_shape
from moe_jax.invariance import is_batch_invariant
from moe_jax.kernels.common import Implementation, check_implementation
from moe_jax.kernels.devices import current_device
from moe_jax.kernels.recurrence import chunked, reference
from moe_jax.kernels.recurrence.reference import State, Tokens
from moe_jax.manual_axes import vary_together

FORGET = -1e4
"""A log-decay that leaves nothing. Minus infinity would give NaN in a masked sum."""


def linear_recurrence(
    queries: Float[Array, "batch seq key_heads d_key"],
    keys: Float[Array, "batch seq key_heads d_key"],
    values: Float[Array, "batch seq heads d_value"],
    log_decay: Float[Array, "batch seq heads"] | Float[Array, "batch seq heads d_key"],
    beta: Float[Array, "batch seq heads"] | None = None,
    *,
    state: State | None = None,
    real: Bool[Array, "batch seq"] | None = None,
    reset: Bool[Array, "batch seq"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch seq heads d_value"], State]:
    """Linear attention with a decaying state. Returns the outputs and the last state, in float32.

    For each token and head:

        state = exp(log_decay) * state       # by head, or by the keys' channel
        value = beta * (value - key @ state) # the delta rule, if there is a `beta`
        state = state + outer(key, value)
        output = query @ state

    `log_decay` is at most 0. Consecutive heads share a key head. The state is emptied before each
    token with `reset`. A token that is not `real` is skipped, whatever it holds, and gives zeros.
    """
    tokens = checked_tokens(queries, keys, values, log_decay, beta, real, reset)
    if state is not None:
        require_shape("state", state, state_shape(tokens))
    return recur(tokens, state, implementation)


def checked_tokens(
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array | None,
    real: Array | None,
    reset: Array | None,
) -> Tokens:
    """With resets and padding written into the values, so that no implementation needs a mask."""
    require(
        keys.ndim == values.ndim == 4
        and keys.size * values.size > 0
        and keys.shape[:2] == values.shape[:2]
        and values.shape[2] % keys.shape[2] == 0,
        "keys and values must be [batch, seq, heads, d] with at least one token, and the keys' "
        f"heads must divide the values'; got {keys.shape} and {values.shape}",
    )
    heads = values.shape[:3]
    require_shape("queries", queries, keys.shape)
    require_shape("log_decay", log_decay, heads + keys.shape[3:] * (log_decay.ndim > 3))
    log_decay = jnp.maximum(log_decay.astype(jnp.float32), FORGET).reshape(*heads, -1)
    if beta is not None:
        require_shape("beta", beta, heads)
    if reset is not None:
        require_shape("reset", reset, heads[:2])
        log_decay = jnp.where(reset[..., None, None], FORGET, log_decay)
    tokens = Tokens(queries, keys, values, log_decay, None if beta is None else beta[..., None])
    if real is None:
        return tokens
    require_shape("real", real, heads[:2])
    return jax.tree.map(lambda x: jnp.where(real[..., None, None], x, 0), tokens)


def state_shape(tokens: Tokens) -> tuple[int, ...]:
    batch, _, heads, d_value = tokens.values.shape
    return batch, heads, tokens.keys.shape[3], d_value


@jax.named_scope("linear_recurrence")
def recur(
    tokens: Tokens, state: State | None, implementation: Implementation | None
) -> tuple[Array, State]:
    """A model names one implementation for all its operations, so any other means the chunks."""
    check_implementation(implementation)
    state = jnp.zeros(state_shape(tokens)) if state is None else state
    tokens, state = vary_together((tokens, state.astype(jnp.float32)))
    # A token's bits must not depend on where its chunk starts, nor on whether it is decoded.
    if implementation == "reference" or is_batch_invariant() or tokens.keys.shape[1] == 1:
        return reference.recur(tokens, state)
    if implementation == "tpu" and _has_fused_kernel(tokens):
        from moe_jax.kernels.recurrence import tokamax  # Pallas takes a while to load.

        return tokamax.recur(tokens, state)
    return chunked.recur(tokens, state)


def _has_fused_kernel(tokens: Tokens) -> bool:
    is_gated_delta = tokens.beta is not None and tokens.log_decay.shape[3] == 1
    fits = tokens.values.dtype == jnp.bfloat16 and tokens.keys.shape[3] <= 256
    is_recent = re.match(r"TPU ?v?[6-9]", current_device().device_kind)
    return bool(is_gated_delta and fits and is_recent and find_spec("tokamax"))
