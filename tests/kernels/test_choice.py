"""What `implementation=None` takes, on devices that are only described. Nothing runs."""

import contextlib
from functools import partial

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from moe_jax import InputError
from moe_jax.kernels import choice
from moe_jax.kernels.attention import Causal
from moe_jax.kernels.verdicts import Verdict
from tests.kernels import real_sizes

H100, B200, A100, L4 = (f"NVIDIA {x}" for x in ("H100 NVL", "GB200", "A100-SXM4-40GB", "L4"))


@pytest.fixture
def device(monkeypatch):
    def describe(kind, **verdict):
        platform = "tpu" if "TPU" in kind else "cuda"
        described = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
        mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=described)
        monkeypatch.setattr(choice, "verdict_for", lambda *_: Verdict(**verdict))
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        jax.clear_caches()

    with contextlib.ExitStack() as stack:
        yield describe


def chosen(function, *args):
    with choice.recording_choices() as choices:
        jax.eval_shape(function, *args)
    (names,) = choices.values()
    return names


@pytest.mark.parametrize(
    ("kind", "verdict", "expected"),
    [
        (H100, {}, "tokamax ragged_dot_mgpu xla"),
        (B200, {}, "tokamax xla"),
        (A100, {"passed": ("gpu",)}, "tokamax xla"),
        (L4, {}, "xla"),
        (L4, {"passed": ("tokamax", "xla")}, "tokamax xla"),
        (H100, {"passed": ("gpu", "tokamax")}, "gpu tokamax ragged_dot_mgpu xla"),
        (H100, {"passed": ("xla",), "failed": ("gpu", "tokamax")}, "ragged_dot_mgpu xla"),
        (H100, {"passed": ("tokamax", "xla", "gpu", "ragged_dot_mgpu")}, "tokamax xla"),
        ("TPU v6 lite", {}, "megablox xla"),
    ],
)
def test_the_fastest_that_passed_come_first(device, monkeypatch, kind, verdict, expected):
    monkeypatch.setattr(choice, "_lacks", lambda name: None)
    device(kind, **verdict)
    assert choice.preference("experts") == tuple(expected.split())


@pytest.mark.parametrize("name", ["V4-Flash sparse attention", "V4-Flash indexer"])
@pytest.mark.parametrize("passed", [(), ("tpu",)])
def test_our_kernels_are_taken_only_once_they_have_passed(device, name, passed):
    device("TPU v5p", passed=passed)
    assert chosen(*real_sizes.OWN_KERNELS[name](None)) == {*(passed or ["xla"])}


def test_a_kernel_that_refuses_the_operands_gives_way_unless_it_was_named(device):
    device("TPU v5p", passed=("tpu",))
    experts = partial(real_sizes.experts, 2**16, 128, 4, 1, None, real_sizes.half)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(real_sizes, "TOKENS", 256)
        assert chosen(*experts(None)) == {"megablox"}
        with pytest.raises(InputError, match=r"'tpu' cannot run: rows of \d+ overflow VMEM"):
            chosen(*experts("tpu"))
    with pytest.raises(InputError, match="'splash' cannot run: experts has only gpu, tpu"):
        chosen(*experts("splash"))


def test_splash_trains_and_xla_decodes(device):
    device("TPU v5p")
    assert chosen(*real_sizes.causal_attention(Causal(None, None), None)) == {"splash"}
    attend, *operands = real_sizes.causal_attention(None, None)
    queries, span = jax.eval_shape(partial(jax.tree.map, lambda x: x[:, :1]), operands[::3])
    assert chosen(attend, queries, *operands[1:3], span) == {"xla"}
