import dataclasses
import math

import pytest

from moe_jax.bench.jobs import Job
from moe_jax.bench.measure import measure
from moe_jax.bench.steps import WholeStep, qwen3, v4
from moe_jax.hf.fit import fitting_settings


@pytest.mark.parametrize(("model", "family"), [(qwen3(), "qwen3_moe"), (v4(), "deepseek_v4")])
def test_transformers_has_the_whole_steps_models(model, family):
    assert fitting_settings(model, {})["model_type"] == family


def test_transformers_takes_the_same_step():
    model = dataclasses.replace(qwen3(shrink=16), num_layers=1)
    row = measure(Job("step", WholeStep(model, 2, 8), "transformers", "float32", is_peer=True))
    first, last = row["losses"]
    assert last < first == pytest.approx(math.log(model.vocab_size), rel=0.05)
