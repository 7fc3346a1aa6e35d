"""DeepSeek-V4.1 on meshes, in RL and at size. Each of these compiles for about a minute."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.plan.figures import on_absent_chips, trace_step
from moe_jax.train.chips import CHIPS
from moe_jax.train.config.load import load_architecture
from tests.helpers import assert_close, loss_and_grads, temporaries, with_gate_scales_joined
from tests.hf.v41 import SMALL, random_model
from tests.rl.agreement import assert_same_bits, packed, sample
from tests.sharding.common import SEGMENTS, TOKENS, mesh_of, sharded

pytestmark = pytest.mark.slow


@jax.jit
def trained(model):
    (loss, stats), grads = loss_and_grads(model, TOKENS, SEGMENTS)
    return loss, stats.indexer.kl, with_gate_scales_joined(grads)


@pytest.fixture(scope="module")
def on_one_device():
    return jax.device_get(trained(random_model(SMALL)))


def test_every_weight_is_trained_and_each_indexer_has_a_loss(on_one_device):
    _, kl, grads = on_one_device
    assert (kl > 0).tolist() == [True, False, True, True]
    assert not [name for name, x in grads.items() if not (x.any() and np.isfinite(x).all())]


@pytest.mark.parametrize("mesh", ["fsdp=2 expert=2 tensor=2", "data=2 context=2 tensor=2 zigzag"])
def test_a_mesh_equals_one_device(mesh, on_one_device):
    context, axes = mesh_of(mesh)
    with context:
        model = sharded(random_model(SMALL, axes=axes))
        table = model.layers.prefix[1].engram.table[...]
        assert table.addressable_shards[0].data.shape[1] == (1 if "fsdp" in mesh else 4)
        assert_close(trained(model), on_one_device)


def with_one_source(ratios, index_layers):
    candidates = mj.CandidateConfig(layer=0, blocks=2, size=3)
    attention = dataclasses.replace(
        SMALL.attention,
        ratios=ratios,
        kv_layers=(0,),
        index_layers=index_layers,
        candidates=candidates,
    )
    engram = dataclasses.replace(SMALL.engram, layers=(0,))
    return dataclasses.replace(SMALL, num_layers=len(ratios), attention=attention, engram=engram)


def test_scanned_layers_generate_on_a_mesh_and_replay():
    config = with_one_source((1,) * 5, (0, 1, 3))
    with mesh_of("fsdp=2 expert=2")[0]:
        model = sharded(random_model(config))
        made, rollouts = jax.device_get(sample(model, (21, 1, 10), 9, record=True))
    model, (experts, entries) = random_model(config), made.selections
    assert len(model.layers.period) == 2

    @jax.jit
    def error(entries):
        logprobs = mj.token_logprobs(model, *rollouts[:2], replay=mj.Selections(experts, entries))
        return abs(logprobs * rollouts.is_sampled - rollouts.logprobs).max()

    assert error(entries) < 2e-5
    assert error(np.full_like(entries, -1)) < 2e-5  # Chosen afresh.
    assert error(np.where(np.arange(3) < 1, entries, -1)) > 1e-2


def test_batch_invariance():
    model = random_model(with_one_source((2, 2), (0, 1)), batch_invariant=True, dtype="bfloat16")
    _, rollouts = sample(model, (21, 1, 10), 9)
    assert_same_bits(packed(model, rollouts) * rollouts.is_sampled, rollouts.logprobs)


def test_lora_changes_nothing_at_first_and_is_merged_on_export(tmp_path):
    model = random_model(with_one_source((2, 2), (0,)))
    before = model(TOKENS)[0]
    mj.add_lora(model, mj.LoRAConfig(2), rngs=nnx.Rngs(0))
    assert_close(model(TOKENS)[0], before)
    nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.LoRAParam)))
    mj.save_pretrained(model, tmp_path / "merged")
    after = model(TOKENS)[0]
    assert np.abs(after - before).max() > 0.1
    assert_close(mj.load_pretrained(tmp_path / "merged")(TOKENS)[0], after)


def test_memory_is_linear_in_the_length():
    model = random_model(with_one_source((1, 1), (0, 1)))
    short, long = (
        temporaries(loss_and_grads, model, jax.ShapeDtypeStruct((1, length), np.int32))
        for length in (4096, 40960)
    )
    assert long <= 11 * short


@pytest.mark.parametrize("chip", ["h100", "v5p"])
def test_the_step_lowers_at_the_published_widths(chip):
    """A layer of each kind, at a length that needs both levels. No device gathers a table."""
    layers = (
        "model.num_layers=5",
        "model.engram.layers=[0]",
        "model.attention={ratios: [0, 2, 2, 1, 1], kv_layers: [1, 3], index_layers: [1, 3, 4]}",
        "model.attention.candidates.layer=3",
    )
    sizes = "mesh.fsdp=8", "mesh.expert=32", "mesh.context=2", "train.seq_len=32768"
    config, platform = (
        load_architecture("v41_flash", layers + sizes, platform="tpu"),
        CHIPS[chip].platform,
    )
    with on_absent_chips(CHIPS[chip], config.mesh.sizes) as mesh:
        traced = trace_step(config, mesh)[1]
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "tensor<384006168x1xf32>" in text
    assert not [x for x in text.splitlines() if "all_gather" in x and "384006168x" in x]
