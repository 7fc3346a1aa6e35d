"""Compile time follows the size of the program, which `benchmarks/compiling.py` times."""

import moe_jax as mj
from tests.helpers import randomized
from tests.meshes.test_models import MESHES, V4, loss_stats_and_gradients
from tests.sharding.common import mesh_of, sharded


def test_v4s_layers_share_their_code_on_a_mesh():
    context, axes = mesh_of(MESHES[-1])
    with context:
        model = sharded(randomized(lambda rngs: mj.Decoder(V4, axes=axes, rngs=rngs)))
        operations = loss_stats_and_gradients.lower(model).as_text().count("stablehlo.")
    assert operations < 18_000
