"""Generation on a mesh: one device's answer, and no weight that travels for each token."""

import dataclasses
import functools
import warnings

import jax
import pytest

import moe_jax as mj
from moe_jax.sharding import decoding, shard_map
from tests.helpers import GROUPED, assert_close, random_tokens, tiny_model
from tests.sharding.common import collectives_in, sharded

WIDE = dataclasses.replace(
    GROUPED,
    d_model=32,
    num_layers=2,
    attention=mj.AttentionConfig(num_heads=4, num_kv_heads=2, head_dim=16),
    d_expert=32,
)
SMALLEST_MATRIX = 32 * 16
"""Of a device's attention and experts, on any mesh here."""
PROMPTS = [random_tokens(length, length).tolist() for length in (9, 1, 9, 5, 12, 9, 3)]


def rollouts(model, batch_size=2):
    """Rows end early, and others take their places."""
    limits = [6, 2, 5, 6, 1, 3, 4]
    return mj.generate(model, PROMPTS, max_new_tokens=limits, record=True, batch_size=batch_size)


@functools.cache
def on_one_device():
    return jax.device_get(rollouts(tiny_model(WIDE)))


@pytest.fixture
def decoding_loops(monkeypatch):
    """The arguments of each call of the decoding loop, as shapes."""
    calls, compiled = [], shard_map._compiled

    def spy(run, call, *args):
        if call.function.__name__ == "_decode":
            calls.append(functools.cache(run.lower(call, *args).compile))
        return run(call, *args)

    monkeypatch.setattr(shard_map, "_compiled", lambda **x: functools.partial(spy, compiled(**x)))
    return calls


@pytest.mark.parametrize(
    ("mesh", "free", "parts"),
    [
        ({"tensor": 2, "fsdp": 2}, 1.0e6, 2),  # Gathered over fsdp, once.
        ({"fsdp": 4}, 2.0e5, 4),  # No room for that, so fsdp splits heads and widths.
    ],
)
def test_weights_stay_where_they_are(mesh, free, parts, decoding_loops, monkeypatch):
    expected, model = on_one_device(), tiny_model(WIDE)
    monkeypatch.setattr(decoding, "free_bytes", lambda _: free)
    with jax.set_mesh(mj.make_mesh(**mesh)), warnings.catch_warnings(action="error"):
        assert_close(rollouts(sharded(model)), expected)
    program = decoding_loops[-1]()
    assert 0 < max(x.size for x in collectives_in(program.as_text())) < SMALLEST_MATRIX
    memory, whole = program.memory_analysis(), sum(x.nbytes for x in jax.tree.leaves(model))
    weights = memory.argument_size_in_bytes - memory.alias_size_in_bytes  # The cache is donated.
    assert whole / parts < weights < whole / parts + whole / 5


def test_without_room_for_a_copy_weights_are_gathered_as_they_are_used(monkeypatch):
    monkeypatch.setattr(decoding, "free_bytes", lambda _: 0)
    with jax.set_mesh(mj.make_mesh(fsdp=2)):
        model = sharded(tiny_model(WIDE))
    with pytest.warns(match="gathered for each token"):  # On the weights' own mesh.
        assert_close(rollouts(model), on_one_device())
