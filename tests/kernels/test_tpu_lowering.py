"""The TPU kernels at real sizes. They are lowered, not compiled or run.

Lowering accepts blocks of any size, so the memory that they take is added up here.
"""

import math

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from moe_jax.kernels.choice import recording_choices
from moe_jax.kernels.common import round_up
from moe_jax.kernels.tpu import BLOCK_BYTES, VMEM_BYTES
from moe_jax.kernels.verdicts import Verdict
from moe_jax.plan.figures import trace_step
from moe_jax.train.config.load import load_config
from tests.kernels import real_sizes

CHIPS = {"TPU v5p": "TPU_V5P", "TPU v6 lite": "TPU_V6E", "TPU7x": "TPU_7X"}
KERNELS = real_sizes.OWN_KERNELS | real_sizes.SHIPPED_KERNELS


def mesh_of(kind, **sizes):
    device = AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    types = (AxisType.Auto,) * len(sizes)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), types, abstract_device=device)


def pallas_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        for inner in jaxprs_in_params(equation.params):
            yield from pallas_calls(inner)


def memory(call):
    """Bytes of VMEM and of SMEM, with each block's buffers and the padding of its last two axes."""
    grid, sizes = call["grid_mapping"], {"vmem": 0, "smem": 0}
    modes = [mapping.pipeline_mode for mapping in grid.block_mappings]
    buffers = [1] * grid.num_index_operands + [m.buffer_count if m else 2 for m in modes]
    buffers += [1] * grid.num_scratch_operands
    for ref, count in zip(call["jaxpr"].invars, buffers, strict=True):
        (*outer, rows, columns), itemsize = (1, 1, *ref.aval.shape), ref.aval.dtype.itemsize
        space = "smem" if "smem" in str(ref.aval.memory_space).lower() else "vmem"
        rows = rows if space == "smem" else round_up(rows, 32 // itemsize)
        sizes[space] += count * math.prod(outer) * rows * round_up(columns, 128) * itemsize
    return sizes["vmem"], sizes["smem"]


def lowered_kernels(kind, function, *args):
    with jax.default_matmul_precision("default"):
        traced = jax.jit(function).trace(*args)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    chip, calls = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion[CHIPS[kind]], 1), []
    assert "tpu_custom_call" in text
    assert chip.vmem_capacity_bytes > VMEM_BYTES
    for call in pallas_calls(traced.jaxpr.jaxpr):
        vmem, smem = memory(call)
        calls.append(name := call["jaxpr"].debug_info.func_name)
        assert 0 < vmem <= (16 * 2**20 if "splash" in name else BLOCK_BYTES), name
        assert smem <= chip.smem_capacity_bytes // 4, name
    return calls


@pytest.mark.parametrize("kind", CHIPS)
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_fits(name, kind):
    with jax.sharding.use_abstract_mesh(mesh_of(kind, x=1)):
        assert lowered_kernels(kind, *KERNELS[name]("tpu"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHIPS)
def test_a_v4_layers_training_step(kind):
    with jax.sharding.use_abstract_mesh(mesh := mesh_of(kind, expert=16, context=2)):
        step = real_sizes.training_step(real_sizes.V4_FLASH_LAYER, mesh, "tpu")
        assert set(lowered_kernels(kind, *step)) == real_sizes.KERNEL_NAMES


@pytest.mark.slow
@pytest.mark.parametrize("context", [1, 2])
def test_a_qwen3_layers_training_step(context):
    with jax.sharding.use_abstract_mesh(mesh := mesh_of("TPU v5p", expert=4, context=context)):
        step = real_sizes.training_step(real_sizes.QWEN3_LAYER, mesh, "tpu")
        assert sum("splash" in name for name in set(lowered_kernels("TPU v5p", *step))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHIPS)
@pytest.mark.parametrize(("name", "fsdp", "expert"), [("qwen3_30b", 1, 8), ("v4_flash", 8, 32)])
def test_the_published_models_steps_take_fused_kernels(name, fsdp, expert, kind, monkeypatch):
    def only_sparse_attention_passed(operation, _):
        return Verdict(passed=("tpu",) * (operation in ("sparse_attention", "indexer")))

    monkeypatch.setattr("moe_jax.kernels.choice.verdict_for", only_sparse_attention_passed)
    sizes = f"mesh.fsdp={fsdp}", f"mesh.expert={expert}", f"train.batch_size={4 * fsdp * expert}"
    config, _ = load_config(name, sizes)
    jax.clear_caches()
    with (
        jax.sharding.use_abstract_mesh(mesh := mesh_of(kind, **config.mesh.sizes)),
        jax.default_matmul_precision("default"),
        recording_choices() as choices,
    ):
        trace_step(config, mesh)[1].lower(lowering_platforms=("tpu",))
    jax.clear_caches()
    assert choices.pop("experts") == {"megablox"}
    own = {"sparse_attention": {"tpu"}, "indexer": {"tpu"}}
    assert choices == (own if name == "v4_flash" else {"dense_attention": {"splash"}})
