"""PaddleNLP gate options."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace as Flags
from typing import Any

from moe_jax.errors import require_choice, require_integers
from moe_jax.routing.candidates import Groups
from moe_jax.routing.capacity import Capacity
from moe_jax.routing.compat import Fields, read_flags

DEFAULTS = {
    "method": "topkgating",
    "num_experts": None,
    "top_k": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "drop_tokens": True,
    "drop_policy": "probs",
    "capacity_factor": 1.0,
    "eval_capacity_factor": None,
    "min_capacity": 1,
    "max_capacity": None,
    "noisy_gate_policy": None,
    "use_rts": True,
    "top2_2nd_expert_sampling": True,
    "seq_aux": False,
    "aux_loss_coeff": 0.0,
    "z_loss_coeff": 0.0,
}
WITHOUT_EFFECT = ("expert_drop", "global_aux_loss", "group")


def paddle_fields(flags: Mapping[str, Any]) -> Fields:
    f = read_flags(flags, DEFAULTS, WITHOUT_EFFECT)
    require_choice("method", f.method, METHODS)
    fields = {"expert_loss": f.aux_loss_coeff} | METHODS[f.method](f)
    return fields | {
        "num_experts": f.num_experts,
        "score": f.scoring_func,
        "z_loss": f.z_loss_coeff,
    }


def _capacity(f: Flags, priority: Any) -> Capacity | None:
    if not f.drop_tokens:
        return None
    return Capacity(
        f.capacity_factor,
        priority=priority,
        eval_factor=f.eval_capacity_factor,
        minimum=int(f.min_capacity),
        maximum=None if f.max_capacity is None else int(f.max_capacity),
    )


def _topk_without_drops(f: Flags) -> Fields:
    require_integers(f, "top_k")
    rated_by = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}
    require_choice("topk_method", f.topk_method, rated_by)
    grouped = f.topk_method != "greedy"
    return {
        "top_k": f.top_k,
        "groups": Groups(f.n_group, f.topk_group, rated_by[f.topk_method]) if grouped else None,
        "bias_update": "sign" if f.topk_method == "noaux_tc" else None,
        "normalize": f.norm_topk_prob and f.top_k > 1,
        "scale": f.routed_scaling_factor,
        # Paddle's batch loss leaves out 1/top_k.
        "expert_loss": f.aux_loss_coeff * (1 if f.seq_aux else f.top_k),
        "loss_scope": "sequence" if f.seq_aux else "batch",
    }


def _topk(f: Flags) -> Fields:
    require_choice("drop_policy", f.drop_policy, ("probs", "position"))
    capacity = _capacity(f, "weight" if f.drop_policy == "probs" else "position")
    return _topk_without_drops(f) | {"normalize": f.norm_topk_prob, "capacity": capacity}


def _top1(f: Flags) -> Fields:
    require_choice("noisy_gate_policy", f.noisy_gate_policy, (None, "RSample"))
    return {
        "top_k": 1,
        "select": "gumbel" if f.noisy_gate_policy else "top_k",
        "normalize": False,
        "capacity": _capacity(f, "random" if f.use_rts else "position"),
    }


def _top2(f: Flags) -> Fields:
    return {
        "top_k": 2,
        "select": "gumbel_after_first" if f.top2_2nd_expert_sampling else "top_k",
        "normalize": False,
        "capacity": _capacity(f, "choice"),
        "normalize_after_drop": True,
        "count_first_choice_only": True,
    }


METHODS: dict[str, Callable[[Flags], Fields]] = {
    "topkgating_nodrop": _topk_without_drops,
    "topkgating": _topk,
    "top1gating": _top1,
    "top2gating": _top2,
}
