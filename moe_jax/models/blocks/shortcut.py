"""LongCat-Flash's layer: shortcut-connected experts (ScMoE; Cai et al. 2024, arXiv:2404.05019).

It is two dense layers. The experts read the first MLP's input and are added after the second MLP,
so that their exchange between devices can overlap the work in between.
"""

from typing import Any

import jax
from jaxtyping import Array

from moe_jax.errors import require
from moe_jax.layers.layer import Init, run_layer
from moe_jax.models.block import Block, LayerStats, for_attention, for_ffn
from moe_jax.models.config import LayerSpec
from moe_jax.sharding import Context


class ShortcutBlock(Block):
    def create_weights(self, spec: LayerSpec, init: Init) -> None:
        require(
            not spec.attention.num_choices,
            "block='shortcut' attends twice, and a layer records one indexer's choices",
        )
        self.attention, self.second_attention = (self._attention(spec, init) for _ in range(2))
        self.attention_norm, self.second_attention_norm = self._norm(init), self._norm(init)
        self.mlp, self.second_mlp = self._mlp(init), self._mlp(init)
        self.ffn_norm, self.second_mlp_norm = self._norm(init), self._norm(init)
        self.ffn = self._ffn(spec, init) if spec.router else None

    def forward(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, LayerStats, Any]:
        first, second = (None, None) if cache is None else cache
        x, first = _attend(self.attention, self.attention_norm, x, ctx, first)
        with jax.named_scope("ffn"):
            h, routed, router, experts = self.ffn_norm(x), 0, None, None
            if self.ffn is not None:
                routed, router, experts, _ = run_layer(self.ffn, h, for_ffn(ctx))
            x += run_layer(self.mlp, h, for_ffn(ctx))[0]
        x, second = _attend(self.second_attention, self.second_attention_norm, x, ctx, second)
        with jax.named_scope("ffn"):
            x = x + run_layer(self.second_mlp, self.second_mlp_norm(x), for_ffn(ctx))[0] + routed
        return x, LayerStats(router, None, experts), None if cache is None else (first, second)

    def init_cache(self, *sizes: Any) -> Any:
        return self.attention.init_cache(*sizes), self.second_attention.init_cache(*sizes)


@jax.named_scope("attention")
def _attend(attention: Any, norm: Any, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
    y, _, _, cache = run_layer(attention, norm(x), for_attention(ctx), cache)
    return x + y.astype(x.dtype), cache
