"""Which kernel each kind of device gets. These programs are lowered, not compiled or run."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from moe_jax import ExpertMatrices, InputError, MoE, RouterConfig, apply_experts, grouped_matmul
from moe_jax._compat import has_mosaic_gpu


@pytest.fixture(autouse=True)
def _without_tokamax(monkeypatch):
    """tests/gpu has the defaults with it."""
    monkeypatch.setattr("moe_jax.kernels.choice.find_spec", lambda _: None)


def lower(kind, platform, dtype=jnp.bfloat16, tokens=4096, implementation=None):
    """Forward and backward at the widths of Qwen3-30B-A3B."""

    def gradient(x, experts, weights, matrices):
        def function(x, weights, matrices):
            return apply_experts(x, experts, weights, matrices, implementation=implementation)

        y, pull_back = jax.vjp(function, x, weights, matrices)
        return pull_back(y)

    shape = jax.ShapeDtypeStruct
    up, down = shape((16, 2048, 768), dtype), shape((16, 768, 2048), dtype)
    choices = shape((tokens, 8), jnp.int32), shape((tokens, 8), jnp.float32)
    args = shape((tokens, 2048), dtype), *choices, ExpertMatrices(up, up, down)
    return lowered_for(kind, platform, gradient, *args)


def lowered_for(kind, platform, gradient, *args):
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), jax.default_matmul_precision("default"):
        return jax.jit(gradient).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("kind", ["TPU v5p", "TPU v6 lite"])
def test_tpu_uses_megablox(kind, dtype):
    text = lower(kind, "tpu", dtype)
    assert "tpu_custom_call" in text
    assert "stablehlo.dot_general" not in text


@pytest.mark.skipif(not has_mosaic_gpu(), reason="Mosaic GPU needs jax 0.11.2")
def test_hopper_without_tokamax_uses_the_kernels_of_jax():
    text = lower("NVIDIA H100 80GB HBM3", "cuda")
    assert text.count("custom_call @mosaic_gpu") == 6
    assert "stablehlo.dot_general" not in text


@pytest.mark.parametrize(
    ("kind", "dtype"), [("NVIDIA A100", jnp.bfloat16), ("NVIDIA H100 80GB HBM3", jnp.float32)]
)
def test_other_gpus_and_dtypes_use_a_few_batched_products(kind, dtype):
    text = lower(kind, "cuda", dtype)
    assert 0 < text.count("stablehlo.dot_general") <= 6
    assert "mosaic_gpu" not in text
    assert "ragged_dot" not in text


@pytest.mark.parametrize(("kind", "platform"), [("TPU v5p", "tpu"), ("NVIDIA H100", "cuda")])
@pytest.mark.parametrize("devices", [8, 32])
def test_the_kernels_lower_inside_the_exchange_under_remat(kind, platform, devices):
    if platform == "cuda" and not has_mosaic_gpu():
        pytest.skip("Mosaic GPU needs jax 0.11.2")
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    mesh = AbstractMesh((devices,), ("expert",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), jax.default_matmul_precision("default"):
        moe = jax.eval_shape(lambda: MoE(2048, 768, RouterConfig(128, 8), rngs=nnx.Rngs(0)))
        x = jax.ShapeDtypeStruct(
            (devices, 1024, 2048), jnp.bfloat16, sharding=NamedSharding(mesh, jax.P("expert"))
        )
        gradient = jax.grad(jax.checkpoint(lambda moe, x: moe(x)[0].astype(jnp.float32).var()))
        text = jax.jit(gradient).trace(moe, x).lower(lowering_platforms=(platform,)).as_text()
    assert {"tpu": "tpu_custom_call", "cuda": "mosaic_gpu"}[platform] in text


@pytest.mark.parametrize(
    ("kind", "platform", "call"),
    [
        ("TPU v5p", "tpu", "tpu_custom_call"),
        ("NVIDIA H100", "cuda", "mosaic_gpu"),
        ("NVIDIA A100", "cuda", "dot_general"),
    ],
)
def test_the_grouped_matmul_alone_takes_the_same_kernels(kind, platform, call):
    if call == "mosaic_gpu" and not has_mosaic_gpu():
        pytest.skip("Mosaic GPU needs jax 0.11.2")

    def gradient(rows, matrices, sizes):
        y, pull_back = jax.vjp(lambda *x: grouped_matmul(*x, sizes), rows, matrices)
        return pull_back(y)

    shape = jax.ShapeDtypeStruct
    args = shape((1000, 256), jnp.bfloat16), shape((8, 256, 128), "f4"), shape((8,), "i4")
    text = lowered_for(kind, platform, gradient, *args)
    assert call in text
    assert ("dot_general" in text) == (call == "dot_general")


def test_a_kernel_refuses_offsets_past_int32():
    with pytest.raises(InputError, match=r"2\*\*31"):
        lower("TPU v5p", "tpu", tokens=2**17, implementation="tpu")
