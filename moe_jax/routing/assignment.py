"""The result of routing, and other views of it."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import InputError, require
from moe_jax.routing.capacity import choice_order, queue_positions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Each token's experts and their weights. Padding and drops have expert -1, weight 0."""

    experts: Int[Array, "batch seq k"]
    weights: Float[Array, "batch seq k"]
    selected: Int[Array, "batch seq k"] = None  # type: ignore[assignment]
    """The experts before any drop, as `replay` takes them. By default, `experts`."""
    num_experts: int | None = dataclasses.field(default=None, metadata={"static": True})
    capacity: int | None = dataclasses.field(default=None, metadata={"static": True})
    """A bound on any expert's load in the global batch; None if dropless."""
    slots_by_choice: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.selected is None:
            object.__setattr__(self, "selected", self.experts)

    @property
    def _columns(self) -> int:
        if self.num_experts is None:
            raise InputError("this view has a column per expert: pass Routing(..., num_experts=)")
        return self.num_experts

    def dense(self) -> Float[Array, "batch seq experts"]:
        """The weights, with zero for experts not taken."""
        return self._spread(self.weights, self.experts, self._columns)

    def slots(self) -> Int[Array, "batch seq k"]:
        """Each assignment's row in its expert's buffer, or -1."""
        order = choice_order(self.experts) * self.slots_by_choice
        return jnp.where(self.experts >= 0, queue_positions(self.experts, order), -1)

    def combine(self, capacity: int | None = None) -> Float[Array, "batch seq experts slots"]:
        """GShard's combine tensor: each weight at its (expert, slot). It is large.

        Dropless, there are as many slots as the largest load, which `jit` cannot know:
        pass `capacity` there. Assignments past it are left out.
        """
        return self._by_slot(self.weights, capacity)

    def dispatch(self, capacity: int | None = None) -> Bool[Array, "batch seq experts slots"]:
        """GShard's dispatch mask: true at each assignment's (expert, slot)."""
        return self._by_slot(jnp.ones_like(self.weights), capacity) > 0

    def _by_slot(self, values: Array, capacity: int | None) -> Array:
        slots = self.slots()
        capacity = capacity or self.capacity
        if capacity is None:
            require(
                not isinstance(slots, jax.core.Tracer),
                "a dropless routing has no static number of slots: pass capacity= under jit",
            )
            capacity = int(slots.max()) + 1
        columns = jnp.where(slots < capacity, self.experts * capacity + slots, -1)
        spread = self._spread(values, columns, self._columns * capacity)
        return spread.reshape(*slots.shape[:2], self._columns, capacity)

    @staticmethod
    def _spread(values: Array, columns: Array, width: int) -> Array:
        row, position, _ = jnp.indices(columns.shape, sparse=True)
        zeros = jnp.zeros((*columns.shape[:2], width), values.dtype)
        return zeros.at[row, position, columns].add(
            values, mode="drop", wrap_negative_indices=False
        )
