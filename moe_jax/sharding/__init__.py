"""Meshes, and the collectives that give one device's answer on any of them."""

from moe_jax.sharding.entry import Results, Shard, run_sharded
from moe_jax.sharding.layout import Layout
from moe_jax.sharding.mesh import Axes, make_mesh, place, replicated, simulate_devices
from moe_jax.sharding.weights import (
    Cut,
    ShardedModule,
    gather_weights,
    new_weight,
    weight_shardings,
)

__all__ = [
    "Axes",
    "Cut",
    "Layout",
    "Results",
    "Shard",
    "ShardedModule",
    "gather_weights",
    "make_mesh",
    "new_weight",
    "place",
    "replicated",
    "run_sharded",
    "simulate_devices",
    "weight_shardings",
]
