"""Routing as plain functions: score, select, weigh, capacity, losses."""

from moe_jax.routing.assignment import Routing
from moe_jax.routing.bias import next_expert_bias, update_expert_bias
from moe_jax.routing.checks import check_choices, check_hash_table
from moe_jax.routing.config import Capacity, Groups, RouterConfig
from moe_jax.routing.gating import gate, router_logits
from moe_jax.routing.losses import RouterTotals, orthogonal_loss
from moe_jax.routing.noise import row_keys
from moe_jax.routing.per_token import require_per_token
from moe_jax.routing.quantile import no_quantiles
from moe_jax.routing.route import count_routing, route, route_tokens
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
    "check_choices",
    "check_hash_table",
    "count_routing",
    "default_hash_table",
    "gate",
    "next_expert_bias",
    "no_quantiles",
    "orthogonal_loss",
    "require_per_token",
    "route",
    "route_tokens",
    "router_logits",
    "row_keys",
    "update_expert_bias",
]
