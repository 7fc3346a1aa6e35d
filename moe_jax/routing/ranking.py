"""The smallest keys of each group over all devices, by a radix selection.

Only histograms cross between devices, so memory does not grow with the mesh.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from moe_jax.manual_axes import vary_as_total, vary_like


def ordered_bits(x: Float[Array, "*items"]) -> UInt32[Array, "*items"]:
    """Integers that sort as the floats do."""
    bits = jnp.where(x == 0, 0, x).astype(jnp.float32).view(jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))


def among_smallest(
    keys: Sequence[UInt32[Array, "*items"]],
    groups: Int[Array, "*items"],
    room: Int[Array, " groups"],
    axes: tuple[str, ...],
) -> Bool[Array, "*items"]:
    """Whether fewer than `room` items of the same group are smaller. Group -1 takes no part.

    Each of the `keys` breaks the ties of those before it.
    """
    words = jnp.stack(keys)

    def read_byte(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inside, undecided, room = state
        byte = (words[step // 4] >> (24 - 8 * (step % 4)).astype(jnp.uint32)) & 255
        cell = groups * 256 + byte.astype(jnp.int32)
        counts = jnp.zeros(len(room) * 256, jnp.int32).at[cell].add(undecided.astype(jnp.int32))
        counts = lax.psum(counts, axes).reshape(-1, 256)
        # Bytes below a group's boundary fit whole; those at it wait for the next byte.
        fits = jnp.cumsum(counts, axis=1) < room[:, None]
        boundary = fits.sum(1).astype(jnp.uint32)[groups]
        room -= counts.sum(1, where=fits, dtype=room.dtype)
        return inside | (undecided & (byte < boundary)), undecided & (byte == boundary), room

    undecided = vary_like((groups >= 0) & (room[groups] > 0), words)
    start = jnp.zeros_like(undecided), undecided, vary_as_total(room, undecided, axes)
    inside, undecided, _ = lax.fori_loop(0, 4 * len(keys), read_byte, start)
    return inside | undecided
