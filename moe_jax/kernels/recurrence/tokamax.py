"""tokamax's fused kernel for TPU v6 and later, for the delta rule with one decay for each head.

Its form with a decay for each channel takes exponentials of positive sums, and a strong decay or a
reset makes those NaN.
"""

import jax.numpy as jnp
from jaxtyping import Array
from tokamax.ops import tpu

from moe_jax.kernels.common import pad_to_multiples
from moe_jax.kernels.external import differentiable_without_types
from moe_jax.kernels.recurrence.reference import State, Tokens

CHUNK, LANES = 64, 128
STRONGEST = -50.0
"""As good as a reset. The kernel subtracts running sums, so a lower one would cost precision."""


def recur(tokens: Tokens, state: State) -> tuple[Array, State]:
    _, heads, d_key, d_value = state.shape
    queries, keys, values, log_decay, beta = (
        pad_to_multiples(jnp.moveaxis(x, 2, 0).repeat(heads // x.shape[2], axis=0), CHUNK, 1)
        for x in tokens
        if x is not None
    )
    *vectors, state = (pad_to_multiples(x, LANES) for x in (queries, keys, values, state))
    scalars = jnp.maximum(log_decay, STRONGEST), beta[..., 0]
    first = pad_to_multiples(state, LANES, LANES)[:, None]
    outputs, last = differentiable_without_types(_kernel, first, *vectors, *scalars)
    outputs = jnp.moveaxis(outputs, 0, 2)[:, : tokens.keys.shape[1], :, :d_value]
    return outputs, last[:, 0, :, :d_key, :d_value]


def _kernel(state: Array, *tokens: Array) -> tuple[Array, Array]:
    # The device is the mesh's, which need not be present.
    settings = {"config": tpu.KimiDeltaAttentionConfig(), "bypass_device_check": True}
    backward = tpu.KimiDeltaAttention().vjp.replace(**settings)
    operation = tpu.KimiDeltaAttention(vjp=backward, **settings)
    options = {"scale": 1.0, "per_channel_gate": False, "output_final_state": True}
    return operation(*tokens, initial_state=state, **options)
