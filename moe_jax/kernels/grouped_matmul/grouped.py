"""The accelerator path: sort the assignments by expert, then six grouped matmuls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from moe_jax.kernels.autodiff import with_backward_pass
from moe_jax.kernels.common import sum_rows, take_rows
from moe_jax.kernels.grouped_matmul import passes
from moe_jax.kernels.grouped_matmul.backend import Backend, Epilogue, Outputs, Rows, Term, keep
from moe_jax.kernels.grouped_matmul.mlp import Activation, ExpertExtras, ExpertMatrices
from moe_jax.kernels.grouped_matmul.sorting import Groups, sort_into_groups
from moe_jax.kernels.grouped_matmul.xla import BatchedMatmuls
from moe_jax.kernels.tags import tag


class _AllGroups(NamedTuple):
    """`passes.Matmuls` for all experts at once."""

    kernel: Backend
    groups: Groups
    weights: Float[Array, " rows"]
    matrices: ExpertMatrices
    dtype: Any

    def rows_of(self, tokens: Array) -> Rows:
        rows = Rows(tokens, self.groups.assignment // self.groups.row.shape[1])
        return self.kernel.prepare(rows, self.matrices.up.shape[2])

    def up(self, x: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]) -> Outputs:
        return self._matmul([Term(x, self.matrices.first_layer)], epilogue, side_inputs)

    def down(self, hidden: Array) -> Array:
        return self._matmul([Term(Rows(hidden), [self.matrices.down])]).outputs[0]

    def down_transposed(
        self, dy: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]
    ) -> Outputs:
        terms = [Term(dy, [self.matrices.down])]
        return self._matmul(terms, epilogue, side_inputs, transpose=True)

    def up_transposed(self, dprojections: Sequence[Array]) -> Array:
        pairs = zip(dprojections, self.matrices.first_layer, strict=True)
        terms = [Term(Rows(rows), [matrix]) for rows, matrix in pairs]
        return self._matmul(terms, transpose=True).outputs[0]

    def matrix_gradients(
        self, x: Rows, dprojections: Sequence[Array], hidden: Array, dy: Rows
    ) -> ExpertMatrices:
        _, up, down = self.matrices
        first_layer = self.kernel.outer(self.groups, x, list(map(Rows, dprojections)), up.dtype)
        (ddown,) = self.kernel.outer(self.groups, Rows(hidden), [dy], down.dtype)
        return ExpertMatrices.of_layers(first_layer, ddown)

    def narrow(self, rows: Array, matrices: Array) -> Array:
        matrices = matrices.astype(rows.dtype)
        return self.groups.used(BatchedMatmuls().ragged_matmul(rows, matrices, self.groups.sizes))

    def _matmul(
        self,
        terms: list[Term],
        epilogue: Epilogue = keep,
        side_inputs: Sequence[Array] = (),
        transpose: bool = False,
    ) -> Outputs:
        terms = [Term(rows, [x.astype(self.dtype) for x in own]) for rows, own in terms]
        side_inputs = [x.astype(self.dtype) for x in side_inputs]
        return self.kernel.matmul(
            self.groups, terms, self.weights, epilogue, side_inputs, transpose=transpose
        )


def _forward(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    max_rows: int,
    kernel: Backend,
    save: bool = True,
) -> tuple[Float[Array, "tokens d_model"], Any]:
    groups = sort_into_groups(
        experts, len(matrices.up), max_rows, tile=kernel.tile, multiple=kernel.row_multiple
    )
    groups = tag(groups, "routing")
    weights = take_rows(weights.ravel(), groups.assignment)
    matmuls = _AllGroups(kernel, groups, weights, matrices, x.dtype)
    y, saved = passes.forward(matmuls, matmuls.rows_of(x), weights, extras, activation, save)
    residuals = x, weights, matrices, extras, groups, tag(saved, "expert_projections")
    return sum_rows(y, groups.row).astype(x.dtype), residuals


def _backward(
    activation: Activation, max_rows: int, kernel: Backend, residuals: Any, dy: Array
) -> tuple[Any, ...]:
    x, weights, matrices, extras, groups, saved = residuals
    matmuls = _AllGroups(kernel, groups, weights, matrices, x.dtype)
    rows, drows = matmuls.rows_of(x), matmuls.rows_of(dy)
    found = passes.backward(matmuls, rows, weights, extras, activation, saved, drows)
    dx = sum_rows(found.x, groups.row).astype(x.dtype)
    return dx, None, take_rows(found.weights, groups.row), found.matrices, found.extras


apply_experts = with_backward_pass(
    _forward,
    _backward,
    static_argnums=(5, 6, 7),
    primal=lambda *operands: partial(_forward, save=False)(*operands)[0],
)
