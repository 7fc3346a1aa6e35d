"""Reads and writes parts of a large array inside a loop, with no copy of the whole.

On a CPU, jax 0.10 widens all of a bfloat16 array to float32 before it slices or updates it,
and does so outside the loop, where the copy stays. Integers are spared.
"""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.autodiff import not_differentiable
from moe_jax.kernels.devices import device_class

Tree = TypeVar("Tree")


def as_bits(x: Array, dtype: jnp.dtype) -> Array:
    """`x` in `dtype`, for a buffer that a loop updates; `.view(dtype)` reads it back."""
    x = x.astype(dtype)
    return not_differentiable(x).view(jnp.uint16) if dtype == jnp.bfloat16 else x


def unhoisted(tree: Tree, changing: Any) -> tuple[Tree, Any]:
    """Both as they are. `tree` is then widened only inside the loop in which `changing` changes.

    XLA forgets that unless both results are used.
    """
    if device_class() != "cpu" or all(x.dtype != jnp.bfloat16 for x in jax.tree.leaves(tree)):
        return tree, changing
    return lax.optimization_barrier((tree, changing))


def take_slice(stacks: Tree, *index: Int[Array, ""]) -> Tree:
    """Each `stack[layer]` or `stack[layer, expert]`, in a form that a CPU fuses into its reader."""

    def take(stack: Array) -> Array:
        # With two indices, jax 0.12 loads element by element.
        flat = functools.reduce(lambda i, j: i * stack.shape[1] + j, index)
        is_narrow, (stack, flat) = stack.dtype == jnp.bfloat16, unhoisted(stack, flat)
        bits = lax.collapse(as_bits(stack, stack.dtype) if is_narrow else stack, 0, len(index))
        own = lax.dynamic_index_in_dim(bits, flat, keepdims=False, allow_negative_indices=False)
        return own.view(stack.dtype) if is_narrow else own

    return jax.tree.map(take, stacks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """A KV cache's [batch, capacity, ...] values. `slots[...]` gives them, as a copy.

    Inside a scan over layers, `stored` has all layers' values, and `layer` says which are meant.
    """

    stored: Array
    dtype: Any = dataclasses.field(metadata={"static": True})
    layer: Int[Array, ""] | None = None

    @classmethod
    def of(cls, x: Array) -> "Slots":
        return cls(as_bits(x, x.dtype) if device_class() == "cpu" else x, x.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[len(self._outer) :]

    def __getitem__(self, index: Any) -> Array:
        return self.stored[self._outer].view(self.dtype)[index]

    def block(
        self, start: Array, size: int, row: Array | None = None
    ) -> Float[Array, "rows size *rest"]:
        """Of one row of the batch, or of all."""
        (batch, _, *rest), zero = self.shape, jnp.int32(0)
        first, rows = (zero, batch) if row is None else (row, 1)
        corner, sizes = (*self._outer, first, start, *[zero] * len(rest)), (rows, size, *rest)
        own = lax.dynamic_slice(self.stored, corner, (1,) * len(self._outer) + sizes)
        return own.reshape(sizes).view(self.dtype)

    def written(self, slots: Int[Array, "batch seq"], new: Array) -> "Slots":
        """Values for a slot past the capacity are dropped."""
        new, rows = new.astype(self.dtype), jnp.arange(len(new))[:, None]
        new = new if self.stored.dtype == self.dtype else as_bits(new, self.dtype)
        stored = self.stored.at[*self._outer, rows, slots].set(new, mode="drop")
        return dataclasses.replace(self, stored=stored)

    @property
    def _outer(self) -> tuple[Array, ...]:
        return () if self.layer is None else (self.layer,)
