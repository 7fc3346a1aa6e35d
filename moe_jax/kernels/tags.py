"""Names for the values that are dear to recompute, which a remat policy can keep."""

from typing import Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

Tree = TypeVar("Tree")

Tag = Literal[
    "routing",  # The chosen experts, their order by expert, and the hyper-connections' logits.
    "norms",  # Each norm's mean square.
    "dispatch",  # The tokens that the exchange brought to a device's experts.
    "expert_projections",  # Their gate and up projections.
    "combine",  # An MoE layer's output, back on the tokens' own devices.
    "attention",  # The heads' outputs and their log-sum-exp.
    "selection",  # The entries that an indexer chose.
    "indexer_loss",  # Its gradient, which is found together with its value.
    "projections",  # The outputs of every other matrix.
]


def tag(tree: Tree, name: Tag) -> Tree:
    return jax.tree.map(lambda x: checkpoint_name(x, name), tree)
