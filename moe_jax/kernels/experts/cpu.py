"""The CPU path: expert by expert, with gather, products and scatter on one tile in cache."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.experts.mlp import Activation, ExpertMatrices, weighted_hidden
from moe_jax.kernels.experts.schedule import Tile, Visit, make_schedule, over_experts, tile_heights
from moe_jax.kernels.products import as_bits, outer_product, product


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def apply_experts(
    x: Float[Array, "tokens d_model"],
    experts: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    matrices: ExpertMatrices,
    activation: Activation,
) -> Float[Array, "tokens d_model"]:
    return _forward(x, experts, weights, matrices, activation)[0]


def apply_layer(
    x: Array,
    experts: Array,
    weights: Array,
    stacks: ExpertMatrices,
    activation: Activation,
    layer: Array,
) -> Array:
    """The forward pass with one layer of matrices [layers, experts, ...]."""
    return _forward(x, experts, weights, stacks, activation, (layer,))[0]


def _forward(
    x: Array,
    experts: Array,
    weights: Array,
    matrices: ExpertMatrices,
    activation: Activation,
    layer: tuple[Array, ...] = (),
) -> tuple[Array, Any]:
    num_experts, _, d_expert = matrices.gate.shape[-3:]
    heights = tile_heights(experts.size, matrices.gate.shape)
    schedule = make_schedule(experts, num_experts, heights)
    k = experts.shape[1]

    def run_expert(visit: Visit, carry: Any) -> Any:
        gate_up, down = _matrices_of((*layer, visit.expert), matrices, x.dtype)

        def run_tile(tile: Tile, carry: Any) -> Any:
            y, saved = carry
            projected = product("rd,df->rf", _gather(x, tile, k), gate_up)
            hidden = _hidden(activation, projected, _gather(weights.ravel(), tile))
            y = _scatter_add(y, product("rf,fd->rd", hidden.astype(x.dtype), down), tile, k)
            # A last tile spills onto the next visit's rows, which that visit then writes.
            saved = lax.dynamic_update_slice_in_dim(
                saved, as_bits(projected, x.dtype), tile.start, 0
            )
            return y, saved

        return visit.over_tiles(run_tile, carry)

    blank = as_bits(jnp.zeros((len(schedule.assignments), 2 * d_expert)), x.dtype)
    start = jnp.zeros_like(x, jnp.float32), blank
    y, saved = over_experts(schedule, heights, run_expert, start)
    return y.astype(x.dtype), (x, weights, matrices, schedule, saved)


def _backward(activation: Activation, residuals: Any, dy: Array) -> tuple[Any, ...]:
    x, weights, matrices, schedule, saved = residuals
    k, d_expert = weights.shape[1], matrices.gate.shape[2]

    def run_expert(visit: Visit, carry: Any) -> Any:
        gate_up, down = _matrices_of(visit.expert, matrices, x.dtype)

        def run_tile(tile: Tile, carry: Any) -> Any:
            dx, dweights, dgate_up, ddown = carry
            rows, drows = _gather(x, tile, k), _gather(dy, tile, k)
            # A gather, because XLA fuses a dynamic slice into its users and then runs them scalar.
            projected = saved.at[tile.start + jnp.arange(visit.height)].get(
                mode="promise_in_bounds"
            )
            hidden, pull_back = jax.vjp(
                partial(_hidden, activation),
                _zero_invalid(projected, tile).view(x.dtype).astype(jnp.float32),
                _gather(weights.ravel(), tile),
            )
            dprojected, dweight = pull_back(product("rd,fd->rf", drows, down))
            dprojected = dprojected.astype(x.dtype)
            return (
                _scatter_add(dx, product("rf,df->rd", dprojected, gate_up), tile, k),
                _scatter_add(dweights, dweight, tile),
                dgate_up + outer_product(rows, dprojected),
                ddown + outer_product(hidden.astype(x.dtype), drows),
            )

        dx, dweights, dmatrices = carry
        zeros = (jnp.zeros_like(w, jnp.float32) for w in (gate_up, down))
        dx, dweights, dgate_up, ddown = visit.over_tiles(run_tile, (dx, dweights, *zeros))

        def store(stack: Array, one: Array, like: Array) -> Array:
            return lax.dynamic_update_index_in_dim(stack, as_bits(one, like.dtype), visit.expert, 0)

        dexpert = ExpertMatrices(dgate_up[:, :d_expert], dgate_up[:, d_expert:], ddown)
        return dx, dweights, jax.tree.map(store, dmatrices, dexpert, matrices)

    start = (
        jnp.zeros_like(x, jnp.float32),
        jnp.zeros_like(weights.ravel()),
        jax.tree.map(lambda w: as_bits(jnp.zeros_like(w), w.dtype), matrices),
    )
    heights = tile_heights(weights.size, matrices.gate.shape)
    dx, dweights, dmatrices = over_experts(schedule, heights, run_expert, start)
    dmatrices = jax.tree.map(lambda bits, w: bits.view(w.dtype), dmatrices, matrices)
    return dx.astype(x.dtype), None, dweights.reshape(weights.shape), dmatrices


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
