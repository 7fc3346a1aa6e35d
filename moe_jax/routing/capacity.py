"""Each expert's queue of assignments over all devices, and who is dropped from it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, get_args

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from moe_jax.errors import require_choice, require_integers, require_numbers
from moe_jax.manual_axes import vary_as_total, vary_like
from moe_jax.routing.candidates import Candidates, Stream, token_uniform

Priority = Literal["weight", "position", "choice", "random"]


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Token dropping: each expert keeps `factor` times the mean load of one call."""

    factor: float = 1.0
    _: dataclasses.KW_ONLY
    priority: Priority = "weight"
    eval_factor: float | None = None
    minimum: int = 0
    maximum: int | None = None

    def __post_init__(self) -> None:
        require_choice("priority", self.priority, get_args(Priority))
        require_numbers(self, "factor")
        require_integers(self, "minimum", at_least=0)
        if self.eval_factor is not None:
            require_numbers(self, "eval_factor")
        if self.maximum is not None:
            require_integers(self, "maximum")

    def slots(self, assignments: int, num_experts: int, train: bool) -> int:
        """How many of a call's `assignments` one expert keeps."""
        factor = self.factor if train or self.eval_factor is None else self.eval_factor
        # Rounded first, because 1.1 * 10 is a little over 11 in floating point.
        slots = max(math.ceil(round(factor * assignments / num_experts, 6)), self.minimum, 1)
        return slots if self.maximum is None else min(slots, self.maximum)


def survivors(
    candidates: Candidates,
    experts: Int[Array, "batch seq k"],
    weights: Float[Array, "batch seq k"],
) -> tuple[Bool[Array, "batch seq k"], int]:
    """The assignments that fit their expert's queue over the global batch, and its length."""
    config, documents, k = candidates.config, candidates.documents, experts.shape[-1]
    assignments = math.prod(documents.extent.shape) * config.top_k
    slots = config.capacity.slots(assignments, config.total_experts, candidates.train)
    priority, order = config.capacity.priority, []
    if priority == "weight":
        order = [-lax.stop_gradient(weights)]
    elif priority == "choice":
        order = [choice_order(experts)]
    elif priority == "random" and candidates.train:
        order = [token_uniform(candidates.key, documents, Stream.CAPACITY, k)]
    arrival = (documents.number[..., None] * k + jnp.arange(k)).astype(jnp.uint32)
    keys = [*map(ordered_bits, order), arrival]
    room = jnp.full(config.total_experts, min(slots, assignments), jnp.int32)
    return among_smallest(keys, experts, room, documents.extent.axes), slots


def queue_positions(
    experts: Int[Array, "*tokens k"], order: Float[Array, "*tokens k"]
) -> Int[Array, "*tokens k"]:
    """Each assignment's place at its expert: by rising `order`, and then by token."""
    index = jnp.arange(experts.size, dtype=jnp.int32)
    queue, _, source = lax.sort((experts.ravel(), order.ravel(), index), num_keys=3)
    queue_start = lax.cummax(jnp.where(queue != jnp.roll(queue, 1), index, 0))
    return jnp.zeros_like(index).at[source].set(index - queue_start).reshape(experts.shape)


def choice_order(experts: Int[Array, "*tokens k"]) -> Float[Array, "*tokens k"]:
    return lax.broadcasted_iota(jnp.float32, experts.shape, experts.ndim - 1)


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

    Each of the `keys` breaks the ties of those before it. This is a radix selection: only
    histograms cross between devices, so memory does not grow with the mesh.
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
