"""Megatron and MindSpeed-LLM flags. A type reads only its own flags."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace as Flags
from typing import Any

from moe_jax.errors import require, require_choice, require_integers
from moe_jax.routing.candidates import Groups
from moe_jax.routing.capacity import Capacity
from moe_jax.routing.compat import Fields, read_flags

DEFAULTS = {
    "num_experts": None,
    "num_zero_experts": 0,
    "moe_router_topk": 2,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_dtype": None,
    "router_gating_in_fp32": False,
    "topk_softmax_in_fp32": False,
    "moe_input_jitter_eps": 0.0,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "expert_model_parallel_size": 1,
    "moe_router_topk_scaling_factor": 1.0,
    "moe_router_enable_expert_bias": False,
    "moe_router_bias_update_rate": 1e-3,
    "moe_router_quantile_balancing_estimation_scope": "micro_batch",
    "moe_router_quantile_balancing_ema": 0.0,
    "moe_router_qb_num_bins": 1000,
    "norm_topk_prob": False,
    "moe_expert_capacity_factor": None,
    "moe_token_drop_policy": "probs",
    "n_hash_layers": 0,
    "layer_number": None,
    "fix_router": False,
    "seq_aux": False,
    "use_global_aux_loss": False,
    "moe_aux_loss_coeff": 0.0,
    "moe_device_level_aux_loss_coeff": 0.0,
    "moe_comm_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": 0.0,
}
WITHOUT_EFFECT = (
    "deterministic_mode",  # It asks for repeatable kernels, and routing here always repeats.
    "moe_pad_expert_input_to_capacity",
    "moe_revert_type_after_topk",
    "moe_token_dispatcher_type",
    "moe_tp_extend_ep",
)
GATE_DTYPES = {None: "input", "fp32": "float32", "fp64": "float64", "fp8": "float8"}


def megatron_fields(flags: Mapping[str, Any]) -> Fields:
    f = read_flags(flags, DEFAULTS, WITHOUT_EFFECT)
    require_integers(f, "moe_router_topk")
    require_choice("moe_router_load_balancing_type", f.moe_router_load_balancing_type, TYPES)
    require_choice("moe_router_dtype", f.moe_router_dtype, GATE_DTYPES)
    fields = TYPES[f.moe_router_load_balancing_type](f)
    if f.fix_router:
        fields |= {"select": "fixed", "bias_update": None}
    return fields | {
        "num_experts": f.num_experts,
        "top_k": f.moe_router_topk,
        "zero_experts": f.num_zero_experts,
        "gate_dtype": "float32" if f.router_gating_in_fp32 else GATE_DTYPES[f.moe_router_dtype],
        "jitter": f.moe_input_jitter_eps,
        "z_loss": f.moe_z_loss_coeff,
    }


def _bias(f: Flags) -> Fields:
    rule = "sign" if f.moe_router_enable_expert_bias else None
    return {"bias_update": rule, "bias_rate": f.moe_router_bias_update_rate}


def _common(f: Flags, rate_groups_by_two: bool = False) -> Fields:
    score = f.moe_router_score_function
    require_choice("moe_router_score_function", score, ("softmax", "sigmoid", "sqrtsoftplus"))
    post_softmax = score == "softmax" and not f.moe_router_pre_softmax
    fields = _bias(f) | {
        "score": score,
        "select_by": "logit" if post_softmax else "score",
        "normalize": post_softmax or (score != "softmax" and f.moe_router_topk > 1),
        "scale": f.moe_router_topk_scaling_factor,
    }
    if f.moe_router_group_topk:
        require_integers(f, "moe_router_num_groups", "moe_router_group_topk")
        by_two = rate_groups_by_two or f.topk_softmax_in_fp32
        rated_by = 2 if by_two else f.moe_router_topk // f.moe_router_group_topk
        require(rated_by, "moe_router_group_topk must not exceed moe_router_topk")
        fields["groups"] = Groups(f.moe_router_num_groups, f.moe_router_group_topk, rated_by)
    if f.moe_expert_capacity_factor is not None:
        require_choice("moe_token_drop_policy", f.moe_token_drop_policy, ("probs", "position"))
        priority: Any = "weight" if f.moe_token_drop_policy == "probs" else "position"
        fields["capacity"] = Capacity(f.moe_expert_capacity_factor, priority=priority)
    return fields


def _none(f: Flags) -> Fields:
    fields = _common(f, rate_groups_by_two=f.n_hash_layers >= 1)
    if f.n_hash_layers >= 1:
        require_integers(f, "layer_number")
        if f.layer_number <= f.n_hash_layers:
            fields |= {"select": "hash", "bias_update": None, "groups": None}
    if f.seq_aux:
        fields |= {"expert_loss": f.moe_aux_loss_coeff, "loss_scope": "sequence"}
    return fields


def _aux_loss(f: Flags) -> Fields:
    fields = _common(f) | {"normalize_after_drop": f.norm_topk_prob}
    if f.use_global_aux_loss:
        coefficient = f.moe_aux_loss_coeff * f.moe_router_topk
        return fields | {"expert_loss": coefficient, "loss_scope": "all_layers"}
    return fields | {"expert_loss": f.moe_aux_loss_coeff}


def _seq_aux_loss(f: Flags) -> Fields:
    return _common(f) | {"expert_loss": f.moe_aux_loss_coeff, "loss_scope": "sequence"}


def _softmax_topk(f: Flags) -> Fields:
    return _bias(f) | {"normalize": f.norm_topk_prob, "scale": f.moe_router_topk_scaling_factor}


def _group_limited_greedy(f: Flags) -> Fields:
    require_integers(f, "moe_router_group_topk")
    count = f.moe_router_num_groups or f.expert_model_parallel_size
    return {
        "groups": Groups(count, f.moe_router_group_topk),
        "normalize": f.norm_topk_prob and f.moe_router_topk > 1,
        "scale": f.moe_router_topk_scaling_factor,
        "expert_loss": f.moe_aux_loss_coeff,
        "device_loss": f.moe_device_level_aux_loss_coeff,
        "comm_loss": f.moe_comm_aux_loss_coeff,
        "loss_scope": "sequence" if f.seq_aux else "batch",
    }


def _sinkhorn(f: Flags) -> Fields:
    require(not f.moe_aux_loss_coeff, "sinkhorn routing takes no moe_aux_loss_coeff")
    score = "sigmoid" if f.moe_router_topk == 1 else "softmax"
    return {"select": "sinkhorn", "score": score, "normalize": False}


def _quantile_balancing(f: Flags) -> Fields:
    require(not f.moe_aux_loss_coeff, "quantile_balancing takes no moe_aux_loss_coeff")
    rules = {"micro_batch": "micro_batch_quantile", "global_batch": "quantile"}
    scope = f.moe_router_quantile_balancing_estimation_scope
    require_choice("moe_router_quantile_balancing_estimation_scope", scope, rules)
    return _common(f) | {
        "bias_update": rules[scope],
        "bias_ema": f.moe_router_quantile_balancing_ema,
        "bias_bins": f.moe_router_qb_num_bins,
    }


TYPES: dict[str, Callable[[Flags], Fields]] = {
    "none": _none,
    "aux_loss": _aux_loss,
    "seq_aux_loss": _seq_aux_loss,
    "softmax_topk": _softmax_topk,
    "pai_megatron_aux_loss": lambda f: {"normalize": False, "expert_loss": f.moe_aux_loss_coeff},
    "group_limited_greedy": _group_limited_greedy,
    "sinkhorn": _sinkhorn,
    "sparsemixer_topk": lambda f: {"select": "sparsemixer", "normalize": False},
    "quantile_balancing": _quantile_balancing,
}
