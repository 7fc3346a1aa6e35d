"""The two products over groups of rows from which the accelerator paths build the experts."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.common import Kernel, pad_to_multiples, take_rows, trim_to
from moe_jax.kernels.grouped_matmul.sorting import Groups
from moe_jax.manual_axes import without_types


class Rows(NamedTuple):
    """Sorted rows; or tokens, with the `token` of each sorted row."""

    array: Float[Array, "_ width"]
    token: Int[Array, " rows"] | None = None

    def gathered(self) -> "Rows":
        return self if self.token is None else Rows(take_rows(self.array, self.token))


class Term(NamedTuple):
    """Rows, and the matrix that they meet in each product."""

    rows: Rows
    matrices: Sequence[Float[Array, "experts _ _"]]


class Finished(NamedTuple):
    outputs: Sequence[Float[Array, "rows columns"]]
    to_sum: Float[Array, "rows _"] | None = None
    """Only the sums of its rows are kept."""


Finish = Callable[[Sequence[Array], Sequence[Array], Array], Finished]
"""Elementwise, in float32: from the products, the arrays `beside` and the rows' weights."""


def keep(products: Sequence[Array], beside: Sequence[Array], weights: Array) -> Finished:
    return Finished(products)


class GroupedProducts(abc.ABC):
    tile = 1
    """Each group is a multiple of this many rows."""
    row_multiple = 1
    """All rows together are a multiple of this."""

    @abc.abstractmethod
    def matmul(
        self,
        groups: Groups,
        terms: Sequence[Term],
        weights: Float[Array, " rows"],
        finish: Finish = keep,
        beside: Sequence[Float[Array, "rows columns"]] = (),
        *,
        transpose: bool = False,
    ) -> Finished:
        """Product j adds up `rows @ matrices[j]` over the terms, each row with its expert's.

        Outputs have the rows' dtype, and are undefined past the last group.
        """

    @abc.abstractmethod
    def outer(
        self, groups: Groups, left: Rows, rights: Sequence[Rows], dtype: Any
    ) -> list[Float[Array, "experts a b"]]:
        """`left.T @ right` within each group."""

    def prepare(self, rows: Rows, d_expert: int) -> Rows:
        """Gathers the rows, unless the kernels do so themselves."""
        return rows.gathered()


class Unfused(GroupedProducts):
    """From a plain grouped matmul, with all else left to XLA.

    Matrices that share their rows or their result are joined, so that each is read once.
    """

    @abc.abstractmethod
    def ragged_matmul(
        self, rows: Array, matrices: Array, sizes: Array, *, transpose: bool = False
    ) -> Array: ...

    @abc.abstractmethod
    def ragged_outer(self, left: Array, right: Array, sizes: Array) -> Array: ...

    def matmul(
        self,
        groups: Groups,
        terms: Sequence[Term],
        weights: Array,
        finish: Finish = keep,
        beside: Sequence[Array] = (),
        *,
        transpose: bool = False,
    ) -> Finished:
        inputs, outputs = (2, 1) if transpose else (1, 2)
        rows = jnp.concatenate([term.rows.array for term in terms], axis=1)
        matrices = jnp.concatenate([jnp.concatenate(x.matrices, outputs) for x in terms], inputs)
        joined = self.ragged_matmul(rows, matrices, groups.sizes, transpose=transpose)
        products = [x.astype(jnp.float32) for x in jnp.split(joined, len(terms[0].matrices), 1)]
        beside = [x.astype(jnp.float32) for x in beside]
        finished = finish(products, beside, jnp.broadcast_to(weights[:, None], products[0].shape))
        return finished._replace(outputs=[x.astype(rows.dtype) for x in finished.outputs])

    def outer(self, groups: Groups, left: Rows, rights: Sequence[Rows], dtype: Any) -> list[Array]:
        right = jnp.concatenate([x.array for x in rights], axis=1)
        joined = self.ragged_outer(left.array, right, groups.sizes)
        return [x.astype(dtype) for x in jnp.split(joined, len(rights), axis=2)]


class Fused(GroupedProducts, Kernel):
    """Pallas kernels that run `finish` on each tile. Widths are padded to multiples of 128."""

    @abc.abstractmethod
    def tiled_matmul(
        self,
        groups: Groups,
        terms: Sequence[Term],
        weights: Array,
        beside: Sequence[Array],
        *,
        finish: Finish,
        shapes: Finished,
        transpose: bool,
    ) -> Finished:
        """`shapes` are those of `finish` on whole arrays. `to_sum` has a column for each tile."""

    @abc.abstractmethod
    def tiled_outer(
        self, groups: Groups, left: Rows, rights: Sequence[Rows], *, dtype: Any
    ) -> Sequence[Array]: ...

    def matmul(
        self,
        groups: Groups,
        terms: Sequence[Term],
        weights: Array,
        finish: Finish = keep,
        beside: Sequence[Array] = (),
        *,
        transpose: bool = False,
    ) -> Finished:
        columns = terms[0].matrices[0].shape[1 if transpose else 2]
        terms = [
            Term(_widen(rows), [pad_to_multiples(each, 128, 128) for each in matrices])
            for rows, matrices in terms
        ]
        beside = [pad_to_multiples(x, 128) for x in beside]
        whole = jax.ShapeDtypeStruct((len(weights), columns + -columns % 128), jnp.float32)
        shapes = jax.eval_shape(
            finish, [whole] * len(terms[0].matrices), [whole] * len(beside), whole
        )
        options = {"finish": finish, "shapes": shapes, "transpose": transpose}
        outputs, to_sum = without_types(
            self.tiled_matmul, groups, terms, weights, beside, **options
        )
        return Finished([x[:, :columns] for x in outputs], to_sum)

    def outer(self, groups: Groups, left: Rows, rights: Sequence[Rows], dtype: Any) -> list[Array]:
        shape = len(groups.sizes), left.array.shape[1], rights[0].array.shape[1]
        operands = groups, _widen(left), [_widen(right) for right in rights]
        return [trim_to(x, shape) for x in without_types(self.tiled_outer, *operands, dtype=dtype)]


def add_up(parts: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, parts)


def _widen(rows: Rows) -> Rows:
    return rows._replace(array=pad_to_multiples(rows.array, 128))
