"""Routing as plain functions: score, select, weigh, capacity, losses."""

from moe_jax.routing.assignment import Routing
from moe_jax.routing.bias import next_expert_bias, update_expert_bias
from moe_jax.routing.config import Capacity, Groups, RouterConfig
from moe_jax.routing.gating import router_logits
from moe_jax.routing.losses import RouterTotals, orthogonal_loss
from moe_jax.routing.per_token import require_per_token
from moe_jax.routing.pipeline import route
from moe_jax.routing.selection import Candidates, default_hash_table
from moe_jax.routing.stats import RouterStats

__all__ = [
    "Candidates",
    "Capacity",
    "Groups",
    "RouterConfig",
    "RouterStats",
    "RouterTotals",
    "Routing",
    "default_hash_table",
    "next_expert_bias",
    "orthogonal_loss",
    "require_per_token",
    "route",
    "router_logits",
    "update_expert_bias",
]
