"""What a run would need, found without its hardware and without allocating weights."""

from moe_jax.plan.figures import Plan, make_plan
from moe_jax.plan.ranking import Ranking, rank_meshes
from moe_jax.train.chips import CHIPS

__all__ = ["CHIPS", "Plan", "Ranking", "make_plan", "rank_meshes"]
