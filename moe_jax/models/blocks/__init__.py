"""The ways in which a layer wires its sublayers. `ModelConfig.block` names one."""

from typing import Any

from moe_jax.layers.layer import Init
from moe_jax.models.block import Block
from moe_jax.models.blocks.sandwich import SandwichBlock
from moe_jax.models.blocks.shortcut import ShortcutBlock
from moe_jax.models.blocks.single_pass import SinglePassBlock
from moe_jax.models.config import LayerSpec, ModelConfig

BLOCKS = {
    "pre_norm": Block,
    "sandwich": SandwichBlock,
    "shortcut": ShortcutBlock,
    "single_pass": SinglePassBlock,
}


def make_block(config: ModelConfig, spec: LayerSpec, init: Init, implementation: Any) -> Block:
    return BLOCKS[config.block](config, spec, init, implementation)
