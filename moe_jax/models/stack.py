"""The layers: an unrolled prefix, then a scan over a repeating period.

Compile time therefore does not grow with depth. The period's weights are stored stacked.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from moe_jax.invariance import batch_invariantly, with_gradient_of
from moe_jax.layers.moe import MoE
from moe_jax.models.block import Block, LayerStats, Tokens
from moe_jax.models.config import LayerSpec
from moe_jax.models.remat import Remat, check_remat, recomputed
from moe_jax.models.selections import Selections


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


class Stack(nnx.Module):
    def __init__(
        self,
        specs: Sequence[LayerSpec],
        make_block: Callable[..., Block],
        *,
        remat: Remat,
        key: Array,
    ) -> None:
        check_remat(remat)
        self.num_layers, self.remat = len(specs), remat
        prefix, period = find_period(specs)
        keys = jax.random.split(key, len(specs))

        def make(spec: LayerSpec, key: Array) -> Block:
            return make_block(spec, rngs=nnx.Rngs(key))

        self.prefix = nnx.List([make(specs[i], keys[i]) for i in range(prefix)])
        self.period = nnx.List(
            [
                jax.vmap(partial(make, specs[i]))(keys[i::period])
                for i in range(prefix, prefix + period)
            ]
        )

    def blocks(self) -> Iterator[tuple[Block, int | range]]:
        """Each block with its layer, or with the range of layers that it stacks."""
        for layer, block in enumerate(self.prefix):
            yield block, layer
        for offset, block in enumerate(self.period):
            yield block, range(len(self.prefix) + offset, self.num_layers, len(self.period))

    def __call__(self, x: Array, tokens: Tokens) -> tuple[Array, LayerStats]:
        """Each kind of stats comes back stacked over the layers that have it."""

        def run(block: Block, x: Array, layer: Any, prevent_cse: bool = True) -> Any:
            inputs, own = (block, x, tokens, layer), tokens.replay.of_layer(block.config, layer)
            remat = self.remat or tokens.shard.layout.invariant
            ordinary = recomputed(Block.__call__, remat, prevent_cse=prevent_cse)
            if not tokens.shard.layout.invariant:
                return ordinary(*inputs, own)
            # The ordinary code rounds differently, and might choose differently if it could.
            exact = batch_invariantly(lambda: Block.__call__(*inputs, own))
            return with_gradient_of(exact, ordinary(*inputs, exact[1].selections))

        stats = []
        for layer, block in enumerate(self.prefix):
            x, own = run(block, x, layer)
            stats.append(stack_stats([own]))

        def run_period(x: Array, inputs: tuple[Any, Array]) -> tuple[Array, LayerStats]:
            (blocks, first_layer), stats = inputs, []
            for offset, block in enumerate(blocks):
                # One layer per iteration is already safe from being merged with its recomputation.
                x, own = run(block, x, first_layer + offset, prevent_cse=len(blocks) > 1)
                stats.append(own)
            return x, stack_stats(stats)

        if self.period:
            first_layers = jnp.arange(len(self.prefix), self.num_layers, len(self.period))
            x, scanned = lax.scan(run_period, x, (list(self.period), first_layers))
            stats.append(_over_layers(scanned))
        return x, join_stats(stats)

    def init_cache(self, *sizes: Any) -> list[Any]:
        caches = []
        for block, layers in self.blocks():
            cache = block.attention.init_cache(*sizes)
            repeats = (len(layers),) if isinstance(layers, range) else ()
            caches.append(jax.tree.map(partial(lax.broadcast, sizes=repeats), cache))
        return caches

    def swap_cache_axes(self, caches: list[Any]) -> list[Any]:
        """Between layers first, as a scan reads them, and rows first, as a mesh splits them."""
        prefix = len(self.prefix)
        return caches[:prefix] + jax.tree.map(lambda x: x.swapaxes(0, 1), caches[prefix:])

    def decode(
        self, x: Array, tokens: Tokens, caches: list[Any]
    ) -> tuple[Array, list[Any], Selections]:
        caches, prefix, alone = list(caches), len(self.prefix), not tokens.shard.layout.axes
        choices = []
        for layer, block in enumerate(self.prefix):
            x, caches[layer], own = block.decode(x, tokens, caches[layer])
            choices.append(stack_stats([own]))

        def run_period(x: Array, inputs: tuple[Any, Any, Array]) -> tuple[Array, Any]:
            (blocks, caches, repeat), choices = inputs, []
            for offset, (block, stacked) in enumerate(zip(blocks, self.period, strict=True)):
                if alone and isinstance(block.ffn, MoE) and isinstance(stacked.ffn, MoE):
                    # The scan's slice would copy every expert for the few that a token reads.
                    block.ffn.experts = nnx.clone(stacked.ffn.experts)
                    block.ffn.experts.layer = repeat
                x, caches[offset], own = block.decode(x, tokens, caches[offset])
                choices.append(own)
            return x, (caches, stack_stats(choices))

        if self.period:
            repeats = jnp.arange((self.num_layers - prefix) // len(self.period))
            x, (caches[prefix:], scanned) = lax.scan(
                run_period, x, (list(self.period), caches[prefix:], repeats)
            )
            choices.append(_over_layers(scanned))
        return x, caches, join_stats(choices).selections.layers_last()


def _over_layers(scanned: LayerStats) -> LayerStats:
    """[repeats, period, ...] -> [layers, ...]"""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), scanned)


def stack_stats(stats: Sequence[LayerStats]) -> LayerStats:
    return join_stats([jax.tree.map(lambda leaf: leaf[None], layer) for layer in stats])


def join_stats(stacks: Sequence[LayerStats]) -> LayerStats:
    def join(parts: Sequence[Any]) -> Any:
        parts = [part for part in parts if part is not None]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts) if parts else None

    return LayerStats(*map(join, zip(*stacks, strict=True)))
