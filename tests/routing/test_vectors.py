"""Weights, losses and gradients that Megatron and Paddle computed."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import moe_jax as mj

CASES = sorted((Path(__file__).parents[1] / "data" / "router").glob("*.npz"))


def test_every_case_is_present():
    assert len(CASES) == 41


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = dict(np.load(path))
    meta = json.loads(str(case["meta"]))
    config = getattr(mj.RouterConfig, f"from_{meta['source']}")(meta["flags"])
    inputs = {name: case.get(name) for name in ("bias", "token_ids", "hash_table")}

    def objective(logits):
        routing, stats = mj.route(
            logits, config, segment_ids=case.get("mask"), train=meta["train"], **inputs
        )
        weights = routing.dense()
        return (weights * case["cotangent"]).sum() + stats.aux_loss, (weights, stats.aux_loss)

    dlogits, (weights, loss) = jax.jit(jax.grad(objective, has_aux=True))(case["logits"])
    np.testing.assert_array_equal(weights != 0, case["weights"] != 0)
    for name, actual in (("weights", weights), ("aux_loss", loss), ("dlogits", dlogits)):
        np.testing.assert_allclose(actual, case[name], rtol=1e-5, atol=2e-6, err_msg=name)
