import numpy as np
import pytest

import moe_jax as mj
from tests.routing.common import LOGITS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 0}, "num_experts must be an integer of at least 1"),
        ({"top_k": 2.0}, "top_k must be an integer"),
        ({"top_k": 9}, r"top_k \(9\) exceeds"),
        ({"score": "softmx"}, "score must be one of softmax, "),
        ({"score": "no_such_module:f"}, "cannot be imported"),
        ({"select": "best"}, "select must be one of"),
        ({"loss_scope": "global"}, "loss_scope must be one of"),
        ({"gate_dtype": "int8"}, "gate_dtype must be one of"),
        ({"normalize": "no"}, "normalize must be one of"),
        ({"z_loss": -1.0}, "z_loss must be a finite number of at least 0"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"jitter": 1.0}, "jitter must be below 1"),
        ({"capacity": 1.25}, "capacity must be a Capacity"),
        ({"score": "tanh", "expert_loss": 0.1}, "can be negative"),
        ({"select": "sparsemixer", "top_k": 3}, "defined for top_k=2"),
        ({"select": "expert_choice", "count_first_choice_only": True}, "no first choice"),
        ({"select": "expert_choice", "bias_update": "sign"}, "reads no bias"),
        ({"comm_loss": 0.1}, "comm_loss is a sum over groups"),
        ({"groups": mj.Groups(3, 1)}, r"groups.count \(3\) must divide the 8"),
        ({"groups": mj.Groups(4, 1, 3)}, r"groups.rated_by \(3\) exceeds"),
        ({"groups": mj.Groups(8, 1)}, r"top_k \(2\) exceeds the 1 experts"),
        ({"groups": mj.Groups(2, 1), "select": "sinkhorn"}, "would ignore them"),
        ({"bias_update": "sign", "select": "hash"}, "reads no bias"),
        ({"bias_update": "quantile", "top_k": 8}, "first rejected expert"),
        ({"bias_update": "quantile", "score": "relu"}, "between 0 and 1"),
    ],
)
def test_an_impossible_config_names_its_field(changes, message):
    with pytest.raises(ValueError, match=message):
        mj.RouterConfig(**{"num_experts": 8, "top_k": 2, **changes})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mj.Groups(2, 3), r"groups.keep \(3\) exceeds"),
        (lambda: mj.Selector("top_k"), "needs a function"),
        (lambda: mj.Selector(len, reads="bias"), "reads must be one of"),
        (lambda: mj.Capacity(0), "factor must be a finite number above 0"),
        (lambda: mj.Capacity(priority="probs"), "priority must be one of"),
        (lambda: mj.RouterConfig.preset("gpt"), "preset must be one of switch"),
        (lambda: mj.RouterConfig.from_paddle({}), "num_experts is required"),
        (
            lambda: mj.RouterConfig.from_paddle({"num_experts": 8, "topk": 1}),
            "did you mean 'top_k'",
        ),
        (
            lambda: mj.RouterConfig.from_paddle({"num_experts": 8, "scoring_func": "x"}),
            "score must",
        ),
        (
            lambda: mj.RouterConfig.from_megatron(
                {
                    "num_experts": 8,
                    "moe_router_load_balancing_type": "sinkhorn",
                    "moe_aux_loss_coeff": 1,
                }
            ),
            "takes no moe_aux_loss_coeff",
        ),
    ],
)
def test_parts_presets_and_flags_are_checked(make, message):
    with pytest.raises(ValueError, match=message):
        make()


IDS = np.zeros((2, 12), int)


@pytest.mark.parametrize(
    ("select", "inputs", "message"),
    [
        ("top_k", {"logits": LOGITS[..., :7]}, r"logits must be \[\.\.\., 8\]"),
        ("top_k", {"bias": np.zeros(1)}, "bias must have shape"),
        ("top_k", {"segment_ids": IDS[:1]}, "segment_ids must have shape"),
        ("top_k", {"replay": np.full((2, 12, 2), 8)}, r"replay must lie in \[-1, 8\)"),
        ("sinkhorn", {"bias": np.zeros(8)}, "reads no bias"),
        ("hash", {}, "pass token_ids="),
        ("hash", {"token_ids": IDS + 1, "hash_table": [[0, 1]]}, "token_ids must lie in"),
        ("hash", {"token_ids": IDS, "hash_table": [[1, 1]]}, "repeats an expert"),
        ("hash", {"token_ids": IDS, "hash_table": [[1, 8]]}, "hash_table must lie in"),
    ],
)
def test_bad_inputs_are_named(select, inputs, message):
    with pytest.raises(ValueError, match=message):
        mj.route(**{"logits": LOGITS, **inputs}, config=mj.RouterConfig(8, 2, select=select))
