"""The kinds of attention. A run config names one by its `kind`."""

from moe_jax.layers.attention.compressed import CompressedAttentionConfig
from moe_jax.layers.attention.cross_layer import CrossLayerAttentionConfig
from moe_jax.layers.attention.dsa import SparseLatentAttentionConfig
from moe_jax.layers.attention.gqa import AttentionConfig
from moe_jax.layers.attention.mla import LatentAttentionConfig

AnyAttention = (
    AttentionConfig
    | LatentAttentionConfig
    | SparseLatentAttentionConfig
    | CompressedAttentionConfig
    | CrossLayerAttentionConfig
)
