"""The layers: an unrolled prefix, then a scan over a repeating period.

Compile time therefore does not grow with depth. The period's weights are stored stacked.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array

from moe_jax.errors import require
from moe_jax.invariance import batch_invariantly, with_gradient_of
from moe_jax.kernels.devices import device_class
from moe_jax.kernels.in_place import Slots, take_slice, unhoisted
from moe_jax.manual_axes import vary_like
from moe_jax.models.block import Block, LayerStats
from moe_jax.models.config import LayerSpec
from moe_jax.models.remat import Remat, check_remat, recomputed
from moe_jax.models.replay import Selections
from moe_jax.sharding import Context
from moe_jax.sharding.params import with_metadata


def find_period(specs: Sequence[LayerSpec]) -> tuple[int, int]:
    """The lengths of prefix and period that leave the fewest layers to compile."""
    count = len(specs)
    options = [
        (prefix, period)
        for period in range(1, count // 2 + 1)
        for prefix in range(count % period, count - 2 * period + 1, period)
        if specs[prefix:-period] == specs[prefix + period :]
    ]
    return min(options, key=sum, default=(count, 0))


def _shared_choices(attentions: Sequence[Any]) -> int:
    """How many choices a token carries from layer to layer; 0 if no layer reuses them."""
    first = next((i for i, x in enumerate(attentions) if x.reuses_choices), None)
    if first is None:
        return 0
    count = max((x.num_choices for x in attentions[:first]), default=0)
    require(count, f"layer {first} shares a selection, and no layer before it makes one")
    return count


class Stack(nnx.Module):
    def __init__(
        self, specs: Sequence[LayerSpec], make: Callable[..., Block], remat: Remat, key: Array
    ) -> None:
        check_remat(remat)
        self.first, self.num_layers, self.remat = 0, len(specs), remat
        self.shared_choices = _shared_choices([spec.attention for spec in specs])
        prefix, period = find_period(specs)
        keys = jax.random.split(key, len(specs))
        self.prefix = nnx.List([make(specs[i], keys[i]) for i in range(prefix)])
        self.period = nnx.List(
            with_metadata(jax.vmap(partial(make, specs[i]))(keys[i::period]))
            for i in range(prefix, prefix + period)
        )

    def blocks(self) -> Iterator[tuple[Block, int | range]]:
        """Each block with its layer, or with the range of layers that it stacks."""
        for layer, block in enumerate(self.prefix):
            yield block, layer
        for offset, block in enumerate(self.period):
            yield block, range(len(self.prefix) + offset, self.num_layers, len(self.period))

    def part(self, specs: Sequence[LayerSpec], layers: range) -> "Stack":
        """Only those layers, which keep their numbers, with a prefix and a period of their own."""

        def take(own: Any) -> Block:
            block, rows = self.gathered(np.array(own))
            return jax.tree.map(lambda x: x[rows], block)

        part = jax.tree.map(lambda x: x, self)
        prefix, period = find_period(specs[layers.start : layers.stop])
        part.first, part.num_layers = layers.start, len(layers)
        part.prefix = nnx.List(map(take, layers[:prefix]))
        part.period = nnx.List(take(layers[prefix + i :: period]) for i in range(period))
        return part

    def gathered(self, layers: np.ndarray) -> tuple[Block, np.ndarray]:
        """A block that stacks these layers of one kind, with maybe others, and where each is."""
        stacks, order = [], []
        for block, own in self.blocks():
            if np.isin(own, layers).any():
                is_one = isinstance(own, int)
                stacks.append([x[None] if is_one else x for x in jax.tree.leaves(block)])
                order += np.ravel(own).tolist()
                like = block
        leaves = [jnp.concatenate(parts) for parts in zip(*stacks, strict=True)]
        rows = np.vectorize(order.index)(layers)
        return jax.tree.unflatten(jax.tree.structure(like), leaves), rows

    def edit(self, change: Callable[[Block, nnx.Rngs], Any], key: Array) -> None:
        def changed(block: Block, key: Array) -> Block:
            change(block, nnx.Rngs(key))
            return block

        keys = jax.random.split(key, self.num_layers)
        for i, (block, layers) in enumerate(list(self.blocks())):
            if isinstance(layers, int):
                changed(block, keys[layers])
            else:
                stacked = jax.vmap(changed)(block, keys[jnp.array(layers)])
                self.period[i - len(self.prefix)] = with_metadata(stacked)

    def __call__(
        self, x: Array, ctx: Context, caches: list[Any] | None = None
    ) -> tuple[Array, LayerStats, list[Any]]:
        """Each kind of stats comes back stacked over the layers that have it."""
        state, stats, caches = self.advance(self.start(x), ctx, caches)
        return state[0], stats, caches

    def advance(self, state: Any, ctx: Context, caches: Any = None) -> tuple[Any, LayerStats, Any]:
        prefix, period, is_decoding = len(self.prefix), list(self.period), caches is not None
        caches = list(caches or [None] * (prefix + len(period)))

        def run_period(carry: Any, inputs: tuple[Any, Any, Array]) -> tuple[Any, Any]:
            (state, slots), (blocks, caches, repeat), stats = carry, inputs, []
            if is_decoding and device_class() == "cpu":
                blocks = take_slice(period, repeat)
            if not ctx.layout.axes:
                blocks = _unsliced(period, blocks, repeat, is_decoding)
            caches = _with_slots(caches, slots, repeat)
            for i, block in enumerate(blocks):
                # One layer per iteration is already safe from being merged with its recomputation.
                layer, is_shared = self.first + prefix + repeat * len(period) + i, len(period) > 1
                state, own, caches[i] = self.run(block, state, ctx, caches[i], layer, is_shared)
                stats.append(own)
            caches, slots = _without_slots(caches)
            return (state, slots), (stack_stats(stats), caches)

        stats = [LayerStats(None, None)]
        for i, block in enumerate(self.prefix):
            block, state = unhoisted(block, state) if is_decoding else (block, state)
            state, own, caches[i] = self.run(block, state, ctx, caches[i], self.first + i)
            stats.append(stack_stats([own]))
        if period:
            repeats = jnp.arange((self.num_layers - prefix) // len(period), dtype=jnp.int32)
            require(
                all(leaf.shape[:1] == repeats.shape for leaf in jax.tree.leaves(period)),
                "the weights in layers.period are stacked over layers: use model.edit_layers",
            )
            # A scan copies what it slices, so the keys and values are carried whole.
            sliced, slots = _without_slots(caches[prefix:])
            (state, slots), (scanned, sliced) = lax.scan(
                run_period, (state, slots), (period, sliced, repeats)
            )
            caches[prefix:] = _with_slots(sliced, slots, None)
            stats.append(jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), scanned))
        return state, join_stats(stats), caches

    def start(self, x: Array) -> tuple[Array, Array | None]:
        """What passes from layer to layer: the residual, and any choices that layers share."""
        shape = *x.shape[:2], self.shared_choices
        return x, jnp.full_like(x, -1, jnp.int32, shape=shape) if self.shared_choices else None

    def run(
        self,
        block: Block,
        state: Any,
        ctx: Context,
        cache: Any,
        layer: Any,
        prevent_cse: bool = True,
    ) -> tuple[Any, LayerStats, Any]:
        """One layer, under the stack's `remat`."""
        (x, choices), replay = state, (ctx.replay or Selections()).of_layer(block.config, layer)
        ctx = ctx.replace(earlier_choices=choices, replay=replay)
        remat = self.remat or ctx.layout.invariant
        ordinary = recomputed(type(block).__call__, remat, prevent_cse=prevent_cse)
        if cache is not None:
            x, stats, cache = block(x, ctx, cache, layer)
        elif ctx.layout.invariant:
            # The ordinary code rounds differently, and might choose differently if it could.
            exact = batch_invariantly(partial(block, x, ctx, None, layer))
            ctx = ctx.replace(replay=exact[1].selections)
            x, stats, cache = with_gradient_of(exact, ordinary(block, x, ctx, None, layer))
        else:
            x, stats, cache = ordinary(block, x, ctx, None, layer)
        if choices is not None and stats.entries is not None:
            choices = vary_like(stats.entries, choices)
        return (x, choices), stats, cache

    def init_cache(self, *sizes: Any) -> list[Any]:
        caches = []
        for block, layers in self.blocks():
            cache = block.init_cache(*sizes)
            repeats = (len(layers),) if isinstance(layers, range) else ()
            caches.append(jax.tree.map(partial(lax.broadcast, sizes=repeats), cache))
        return caches

    def swap_cache_axes(self, caches: list[Any]) -> list[Any]:
        """Between layers first, as a scan reads them, and the batch first, as a mesh does."""
        prefix = len(self.prefix)
        return caches[:prefix] + jax.tree.map(lambda x: x.swapaxes(0, 1), caches[prefix:])


def _unsliced(stacked: Any, sliced: Any, layer: Array, is_decoding: bool) -> Any:
    """Lets a module read its layer from the stack itself, where that spares a copy."""

    def choose(whole: Any, part: Any) -> Any:
        return part._in_stack(whole, layer, is_decoding) if is_able(whole) else part

    def is_able(node: Any) -> bool:
        return isinstance(node, nnx.Module) and getattr(node, "is_fused", False)

    return jax.tree.map(choose, stacked, sliced, is_leaf=is_able)


def _is_slots(node: Any) -> bool:
    return isinstance(node, Slots)


def _without_slots(caches: Any) -> tuple[Any, list[Array]]:
    """The caches with their `Slots` emptied, and the arrays that those held."""
    nodes, structure = jax.tree.flatten(caches, _is_slots)
    emptied = [Slots(None, x.dtype) if _is_slots(x) else x for x in nodes]  # type: ignore[arg-type]
    return jax.tree.unflatten(structure, emptied), [x.stored for x in nodes if _is_slots(x)]


def _with_slots(caches: Any, arrays: list[Array], layer: Array | None) -> Any:
    each = iter(arrays)

    def fill(node: Any) -> Any:
        return Slots(next(each), node.dtype, layer) if _is_slots(node) else node

    return jax.tree.map(fill, caches, is_leaf=_is_slots)


def stack_stats(stats: Sequence[LayerStats]) -> LayerStats:
    return join_stats([jax.tree.map(lambda leaf: leaf[None], layer) for layer in stats])


def join_stats(stacks: Sequence[LayerStats]) -> LayerStats:
    def join(parts: Sequence[Any]) -> Any:
        parts = [part for part in parts if part is not None]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts) if parts else None

    return LayerStats(*map(join, zip(*stacks, strict=True)))
