"""The CPU path: expert by expert, with gather, products and scatter on one tile in cache."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.grouped_matmul.mlp import (
    Activation,
    ExpertExtras,
    ExpertMatrices,
    weighted_hidden,
)
from moe_jax.kernels.grouped_matmul.schedule import (
    Tile,
    Visit,
    make_schedule,
    over_experts,
    tile_heights,
)
from moe_jax.kernels.products import as_bits, outer_product, product, project
from moe_jax.kernels.tags import tag


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    room: int,
) -> Float[Array, "tokens d_model"]:
    return _forward(x, experts, weights, matrices, extras, activation, room)[0]


def apply_layer(
    x: Array,
    experts: Array,
    weights: Array,
    stacks: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    room: int,
    layer: Array,
) -> Array:
    """The forward pass with one layer of matrices [layers, experts, ...]."""
    return _forward(x, experts, weights, stacks, extras, activation, room, (layer,))[0]


def _forward(
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    extras: ExpertExtras,
    activation: Activation,
    room: int,
    layer: tuple[Array, ...] = (),
) -> tuple[Array, Any]:
    num_experts, _, d_expert = matrices.gate.shape[-3:]
    heights = tile_heights(room, matrices.gate.shape)
    schedule = tag(make_schedule(experts, num_experts, room, heights), "routing")
    k = experts.shape[1]

    def run_expert(visit: Visit, carry: Any) -> Any:
        gate_up, down = _matrices_of((*layer, visit.expert), matrices, x.dtype)
        own = jax.tree.map(lambda stack: stack[visit.expert], extras)

        def run_tile(tile: Tile, carry: Any) -> Any:
            y, saved = carry
            rows, weight = _gather(x, tile, k), _gather(weights.ravel(), tile)
            projected = product("rd,df->rf", rows, gate_up)
            if not own.is_empty:
                projected += own.of_gate_and_up(project, rows)
            hidden = _hidden(activation, projected, weight).astype(x.dtype)
            outputs = product("rf,fd->rd", hidden, down)
            if not own.is_empty:
                outputs += own.of_down(project, hidden, weight)
            y = _scatter_add(y, outputs, tile, k)
            # A last tile spills onto the next visit's rows, which that visit then writes.
            saved = lax.dynamic_update_slice_in_dim(
                saved, as_bits(projected, x.dtype), tile.start, 0
            )
            return y, saved

        return visit.over_tiles(run_tile, carry)

    blank = as_bits(jnp.zeros((len(schedule.assignments), 2 * d_expert)), x.dtype)
    start = jnp.zeros_like(x, jnp.float32), blank
    y, saved = over_experts(schedule, heights, run_expert, start)
    return y.astype(x.dtype), (
        x,
        weights,
        matrices,
        extras,
        schedule,
        tag(saved, "expert_projections"),
    )


def _backward(activation: Activation, room: int, residuals: Any, dy: Array) -> tuple[Any, ...]:
    x, weights, matrices, extras, schedule, saved = residuals
    k, d_expert = weights.shape[1], matrices.gate.shape[2]
    is_frozen = extras.left is not None

    def run_expert(visit: Visit, carry: Any) -> Any:
        gate_up, down = _matrices_of(visit.expert, matrices, x.dtype)
        own = jax.tree.map(lambda stack: stack[visit.expert].astype(jnp.float32), extras)

        def run_tile(tile: Tile, carry: Any) -> Any:
            dx, dweights, dexpert = carry
            rows, drows = _gather(x, tile, k), _gather(dy, tile, k)
            weight = _gather(weights.ravel(), tile)
            # A gather, because XLA fuses a dynamic slice into its users and then runs them scalar.
            projected = saved.at[tile.start + jnp.arange(visit.height)].get(
                mode="promise_in_bounds"
            )
            projected = _zero_invalid(projected, tile).view(x.dtype).astype(jnp.float32)
            hidden, pull_back = jax.vjp(partial(_hidden, activation), projected, weight)
            hidden = hidden.astype(x.dtype)

            dhidden = product("rd,fd->rf", drows, down)
            of_down, dhidden_extra, dweight_extra = own.pull_back_down(
                project, hidden, weight, drows
            )
            dprojected, dweight = pull_back(dhidden + dhidden_extra)
            dprojected = dprojected.astype(x.dtype)
            of_gate_and_up, dx_extra = own.pull_back_gate_and_up(project, rows, dprojected)

            dgate_up_down = None
            if not is_frozen:
                dgate_up_down = outer_product(rows, dprojected), outer_product(hidden, drows)
            dextras = jax.tree.map(jnp.add, of_down, of_gate_and_up)
            return (
                _scatter_add(dx, product("rf,df->rd", dprojected, gate_up) + dx_extra, tile, k),
                _scatter_add(dweights, dweight + dweight_extra, tile),
                jax.tree.map(jnp.add, dexpert, (dgate_up_down, dextras)),
            )

        dx, dweights, dstacks = carry
        trained = None if is_frozen else (gate_up, down), own
        zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), trained)
        dx, dweights, (dmatrices, dextras) = visit.over_tiles(run_tile, (dx, dweights, zeros))
        if dmatrices is not None:
            dgate_up, ddown = dmatrices
            dmatrices = ExpertMatrices(dgate_up[:, :d_expert], dgate_up[:, d_expert:], ddown)

        def store(stack: Array, one: Array, like: Array) -> Array:
            return lax.dynamic_update_index_in_dim(stack, as_bits(one, like.dtype), visit.expert, 0)

        return dx, dweights, jax.tree.map(store, dstacks, (dmatrices, dextras), stacks)

    stacks = None if is_frozen else matrices, extras
    start = (
        jnp.zeros_like(x, jnp.float32),
        jnp.zeros_like(weights.ravel()),
        jax.tree.map(lambda w: as_bits(jnp.zeros_like(w), w.dtype), stacks),
    )
    heights = tile_heights(room, matrices.gate.shape)
    dx, dweights, dstacks = over_experts(schedule, heights, run_expert, start)
    dstacks = jax.tree.map(lambda bits, w: bits.view(w.dtype), dstacks, stacks)
    return dx.astype(x.dtype), None, dweights.reshape(weights.shape), *dstacks


apply_experts.defvjp(_forward, _backward)


def _hidden(activation: Activation, projected: Array, weights: Array) -> Array:
    gate, up = jnp.split(projected, 2, axis=1)
    return weighted_hidden(activation, gate, up, weights)


def _matrices_of(expert: Any, matrices: ExpertMatrices, dtype: jnp.dtype) -> tuple[Array, Array]:
    # Without the barrier, XLA hoists a float32 copy of every bfloat16 expert out of the loop.
    expert, matrices = lax.optimization_barrier((expert, matrices))
    gate, up, down = (as_bits(stack[expert], dtype) for stack in matrices)
    return jnp.concatenate([gate, up], axis=1).view(dtype), down.view(dtype)


def _gather(source: Array, tile: Tile, k: int = 1) -> Array:
    rows = as_bits(source, source.dtype).at[tile.assignments // k].get(mode="promise_in_bounds")
    return _zero_invalid(rows, tile).view(source.dtype)


def _zero_invalid(rows: Array, tile: Tile) -> Array:
    # Those rows are other experts' tokens: a NaN there would survive a weight of zero.
    return jnp.where(tile.valid.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


def _scatter_add(target: Array, rows: Array, tile: Tile, k: int = 1) -> Array:
    index = jnp.where(tile.valid, tile.assignments // k, len(target))
    return target.at[index].add(rows, mode="drop")
