"""The CPU path: expert by expert, with gather, matmuls and scatter on one tile in cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.autodiff import with_backward_pass
from moe_jax.kernels.grouped_matmul import passes
from moe_jax.kernels.grouped_matmul.backend import Epilogue, Outputs, Rows, add_up
from moe_jax.kernels.grouped_matmul.mlp import Activation, ExpertExtras, ExpertMatrices
from moe_jax.kernels.grouped_matmul.schedule import (
    Tile,
    Visit,
    inference_heights,
    make_schedule,
    over_experts,
    over_tiles,
    tile_heights,
    update_rows,
)
from moe_jax.kernels.in_place import as_bits, take_slice
from moe_jax.kernels.matmuls import einsum, outer_product, project
from moe_jax.kernels.matvec import matvec, suits_matvec
from moe_jax.kernels.quantized import dequantized, is_quantized
from moe_jax.kernels.tags import tag


class _OneTile(NamedTuple):
    """`passes.Matmuls` for some rows of one expert. Results stay in float32."""

    matrices: ExpertMatrices
    weights: Float[Array, " rows"]
    dtype: Any

    def up(self, x: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]) -> Outputs:
        products = [_product(x.array, matrix) for matrix in self.matrices.first_layer]
        return epilogue(products, side_inputs, self.weights[:, None])

    def down(self, hidden: Array) -> Array:
        return _product(hidden, self.matrices.down)

    def down_transposed(
        self, dy: Rows, epilogue: Epilogue, side_inputs: Sequence[Array]
    ) -> Outputs:
        dhidden = self._transposed(dy.array, self.matrices.down)
        return epilogue([dhidden], side_inputs, self.weights[:, None])

    def up_transposed(self, dprojections: Sequence[Array]) -> Array:
        return add_up(list(map(self._transposed, dprojections, self.matrices.first_layer)))

    def matrix_gradients(
        self, x: Rows, dprojections: Sequence[Array], hidden: Array, dy: Rows
    ) -> ExpertMatrices:
        first_layer = [outer_product(x.array, d.astype(self.dtype)) for d in dprojections]
        return ExpertMatrices.of_layers(first_layer, outer_product(hidden, dy.array))

    def narrow(self, rows: Array, matrices: Array) -> Array:
        return project(rows, matrices)

    def _transposed(self, rows: Array, matrix: Array) -> Array:
        return einsum("rb,ab->ra", rows.astype(self.dtype), matrix)


def _product(rows: Array, matrix: Any) -> Array:
    if suits_matvec(len(rows), matrix.shape):
        return matvec(rows, matrix)
    return einsum("ra,ab->rb", rows, dequantized(matrix).astype(rows.dtype))


def _forward(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    layer: tuple[Array, ...],
    activation: Activation,
    max_rows: int,
    save: bool = True,
) -> tuple[Float[Array, "tokens d_model"], Any]:
    """With a `layer`, the matrices are [layers, experts, ...], and have no gradient."""
    shape, k = matrices.up.shape, experts.shape[1]
    heights = tile_heights(max_rows, shape) if save else inference_heights(max_rows, len(x), shape)
    schedule = tag(make_schedule(experts, shape[-3], max_rows, heights), "routing")

    def run_tile(expert: Array, tile: Tile, carry: Any) -> Any:
        y, saved = carry
        rows, weight = Rows(tile.gather(x, k)), tile.gather(weights.ravel())
        matmuls = _OneTile(take_slice(matrices, *layer, expert), weight, x.dtype)
        own = take_slice(extras, expert)
        outputs, projections = passes.forward(matmuls, rows, weight, own, activation, save)
        saved = [
            tile.store(old, as_bits(new, x.dtype))
            for old, new in zip(saved, projections, strict=True)
        ]
        return tile.scatter_add(y, outputs, k), saved

    blank = as_bits(jnp.zeros((len(schedule.assignments), shape[-1])), x.dtype)
    start = jnp.zeros_like(x, jnp.float32), [blank] * len(matrices.first_layer) * save
    y, saved = over_tiles(schedule, heights, run_tile, start)
    residuals = x, weights, matrices, extras, layer, schedule, tag(saved, "expert_projections")
    return y.astype(x.dtype), residuals


def _backward(activation: Activation, max_rows: int, residuals: Any, dy: Array) -> tuple[Any, ...]:
    x, weights, matrices, extras, layer, schedule, saved = residuals
    k = weights.shape[1]
    is_frozen = bool(layer) or extras.left is not None or is_quantized(matrices.up)

    def run_expert(visit: Visit, carry: Any) -> Any:
        own_matrices = dequantized(take_slice(matrices, *layer, visit.expert))
        own_matrices = jax.tree.map(lambda matrix: matrix.astype(x.dtype), own_matrices)
        own = jax.tree.map(lambda x: x.astype(jnp.float32), take_slice(extras, visit.expert))

        def run_tile(tile: Tile, carry: Any) -> Any:
            dx, dweights, dexpert = carry
            rows, drows = Rows(tile.gather(x, k)), Rows(tile.gather(dy, k))
            weight = tile.gather(weights.ravel())
            matmuls = _OneTile(own_matrices, weight, x.dtype)
            projections = [tile.load(table).view(x.dtype).astype(jnp.float32) for table in saved]
            found = passes.backward(matmuls, rows, weight, own, activation, projections, drows)
            return (
                tile.scatter_add(dx, found.x, k),
                tile.scatter_add(dweights, found.weights),
                jax.tree.map(
                    jnp.add, dexpert, (None if is_frozen else found.matrices, found.extras)
                ),
            )

        def store(stack: Array, one: Array) -> Array:
            bits = as_bits(stack, stack.dtype), as_bits(one, stack.dtype)[None]
            return update_rows(*bits, visit.expert).view(stack.dtype)

        dx, dweights, dstacks = carry
        trained = None if is_frozen else own_matrices, own
        zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), trained)
        dx, dweights, dexpert = visit.over_tiles(run_tile, (dx, dweights, zeros))
        return dx, dweights, jax.tree.map(store, dstacks, dexpert)

    stacks = None if is_frozen else matrices, extras
    start = (
        jnp.zeros_like(x, jnp.float32),
        jnp.zeros_like(weights.ravel()),
        jax.tree.map(jnp.zeros_like, stacks),
    )
    heights = tile_heights(max_rows, matrices.up.shape)
    dx, dweights, dstacks = over_experts(schedule, heights, run_expert, start)
    return dx.astype(x.dtype), None, dweights.reshape(weights.shape), *dstacks, None


def _one_token(
    x: Float[Array, "1 d_model"],
    experts: Int[Array, "1 k"],
    weights: Float[Array, "1 k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    layer: tuple[Array, ...],
    activation: Activation,
) -> Float[Array, "1 d_model"]:
    """All of its experts at once, which needs no sort and wakes the threads less often."""

    def run_expert(expert: Array, weight: Array) -> Array:
        own = take_slice(extras, expert)
        matmuls = _OneTile(take_slice(matrices, *layer, expert), weight, x.dtype)
        return passes.forward(matmuls, Rows(x), weight, own, activation, save=False)[0]

    exists = (experts[0] >= 0) & (experts[0] < matrices.up.shape[-3])
    outputs = jax.vmap(run_expert)(jnp.where(exists, experts[0], 0), weights.T)
    return outputs.sum(0, where=exists[:, None, None]).astype(x.dtype)


def _primal(x: Array, experts: Array, weights: Array, matrices: Any, *others: Any) -> Array:
    if len(x) == 1 and suits_matvec(1, matrices.up.shape):
        return _one_token(x, experts, weights, matrices, *others[:-1])
    return partial(_forward, save=False)(x, experts, weights, matrices, *others)[0]


apply_experts = with_backward_pass(_forward, _backward, static_argnums=(6, 7), primal=_primal)
