"""Routing as plain functions: score, select, weigh, capacity, losses. Start at `route.py`."""

from moe_jax.routing.bias import next_expert_bias, no_quantiles, update_expert_bias
from moe_jax.routing.candidates import Candidates, Groups, Selector, row_keys
from moe_jax.routing.capacity import Capacity
from moe_jax.routing.config import RouterConfig, check_choices, check_hash_table
from moe_jax.routing.losses import RouterStats, RouterTotals, orthogonal_loss
from moe_jax.routing.per_token import require_per_token
from moe_jax.routing.route import Routing, count_routing, gate, route, route_tokens, router_logits
from moe_jax.routing.selectors import default_hash_table
