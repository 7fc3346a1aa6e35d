"""Published routers, as the fields of a `RouterConfig`, at the size of one published model each."""

from typing import Any

from moe_jax.routing.candidates import Groups
from moe_jax.routing.capacity import Capacity


def _router(num_experts: int, top_k: int, **fields: Any) -> dict[str, Any]:
    return {"num_experts": num_experts, "top_k": top_k, **fields}


_DEEPSEEK_BALANCING = {"expert_loss": 1e-4, "loss_scope": "sequence", "bias_update": "sign"}
# transformers leaves 1/top_k out of its balance loss, so its 0.001 is multiplied by top_k.
PRESETS = {
    "switch": _router(
        128,
        1,
        jitter=0.01,
        normalize=False,
        capacity=Capacity(1.25, eval_factor=2.0, priority="position"),
        expert_loss=0.01,
    ),
    "gshard": _router(
        128,
        2,
        select="gumbel_after_first",
        normalize=False,
        capacity=Capacity(1.0, priority="choice"),
        normalize_after_drop=True,
        expert_loss=0.01,
        count_first_choice_only=True,
    ),
    "mixtral": _router(8, 2, expert_loss=0.002, loss_scope="all_layers"),
    "qwen3": _router(128, 8, expert_loss=0.008, loss_scope="all_layers"),
    "deepseek_v2": _router(
        160,
        6,
        groups=Groups(8, 3),
        normalize=False,
        scale=16.0,
        expert_loss=0.003,
        device_loss=0.05,
        comm_loss=0.02,
        loss_scope="sequence",
    ),
    "deepseek_v3": _router(
        256, 8, score="sigmoid", groups=Groups(8, 4, rated_by=2), scale=2.5, **_DEEPSEEK_BALANCING
    ),
    "deepseek_v4": _router(256, 6, score="sqrtsoftplus", scale=1.5, **_DEEPSEEK_BALANCING),
    "expert_choice": _router(64, 2, select="expert_choice", normalize=False),
    "phi_moe": _router(16, 2, select="sparsemixer", normalize=False),
    "longcat": _router(512, 12, zero_experts=256, normalize=False, scale=6.0, bias_update="sign"),
}
