import re

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moe_jax as mj
from moe_jax.hf import pretrained_config
from moe_jax.hf.tensors import copy_finite
from tests.hf.checkpoints import GRANITE_SETTINGS, V4_SETTINGS, granite_tensors, v4_tensors, write

FUSED = "model.layers.1.block_sparse_moe.input_linear.weight"


def test_tensors_land_in_their_layers(tmp_path):
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in granite_tensors().items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model = mj.load_pretrained(write(tmp_path, GRANITE_SETTINGS, tensors))
    ffn = model.layers.period[0].ffn
    assert_array_equal(ffn.experts.up[1], tensors[FUSED][:, 12:].swapaxes(1, 2).astype(np.float32))
    assert model.head is None
    assert ffn.router.deterministic


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(FUSED), f"1 missing: {FUSED}"),
        (lambda t: t.update(renamed=t.pop(FUSED)), f"1 missing: {FUSED}\n  1 unused: renamed"),
        (lambda t: t.update(extra=t[FUSED]), "1 unused: extra"),
        (
            lambda t: t.update({FUSED: t[FUSED][:3]}),
            f"{FUSED} is (3, 24, 16), expected (4, 24, 16)",
        ),
        (lambda t: t.update({FUSED: t[FUSED].astype(np.int32)}), f"{FUSED} holds integers"),
        (lambda t: np.put(t[FUSED], 7, np.nan), f"tensor {FUSED} holds NaN or infinity"),
        (lambda t: np.put(t[FUSED], -1, -np.inf), f"tensor {FUSED} holds NaN or infinity"),
        (lambda t: t.update({"lm_head.weight": np.ones((256, 16))}), "lm_head.weight differs"),
    ],
)
def test_a_wrong_tensor_is_named(edit, message, tmp_path):
    edit(tensors := granite_tensors())
    with pytest.raises(mj.InputError, match=re.escape(message)):
        mj.load_pretrained(write(tmp_path, GRANITE_SETTINGS, tensors))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_exactly_the_finite_values_are_copied(dtype):
    largest, place = float(ml_dtypes.finfo(dtype).max), np.empty(2, dtype)
    copy_finite("t", np.array([largest, -largest]), place)
    assert place.tolist() == [largest, -largest]
    for value in (np.nan, -np.nan, np.inf, -np.inf, 2 * largest, -2 * largest):
        with pytest.raises(mj.InputError, match="cannot hold" if np.isfinite(value) else "NaN"):
            copy_finite("t", np.array([0, value]), place)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GRANITE_SETTINGS | {"model_type": "bert"}, "model_type 'bert' is not supported"),
        ({"model_type": "qwen3_vl_moe"}, "The nearest is 'qwen3_"),
        (
            {"model_type": "x", "text_config": {"model_type": "olmo"}},
            "text_config.model_type 'olmo' is not supported. The nearest is 'olmoe'",
        ),
        (GRANITE_SETTINGS | {"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        (GRANITE_SETTINGS | {"rope_scaling": {"type": "dynamic"}}, "rope_type must be one of"),
        (
            GRANITE_SETTINGS | {"quantization_config": {"bits": 4}},
            "quantization_config.quant_method must be one of",
        ),
        ({"model_type": "qwen3_moe"}, "'num_experts_per_tok' is missing"),
        (V4_SETTINGS | {"norm_topk_prob": False}, "norm_topk_prob=False is not supported"),
        (V4_SETTINGS | {"n_shared_experts": 2}, "n_shared_experts=2 is not supported"),
        (V4_SETTINGS | {"compress_ratios": [2]}, "each of compress_ratios must be one of"),
    ],
)
def test_an_unsupported_setting_is_named(settings, message, tmp_path):
    with pytest.raises(mj.InputError, match=re.escape(message)):
        mj.load_pretrained(write(tmp_path, settings, granite_tensors()))


def test_one_absent_expert_is_named(tmp_path):
    del (tensors := v4_tensors())["layers.0.ffn.experts.1.w2.weight"]
    with pytest.raises(mj.InputError, match=r"1 missing: layers\.0\.ffn\.experts\.1\.w2\.weight"):
        mj.load_pretrained(write(tmp_path, V4_SETTINGS, tensors))


def test_both_spellings_of_rope_settings_are_read(tmp_path):
    def rope(**settings):
        folder = write(tmp_path, GRANITE_SETTINGS | settings, granite_tensors())
        return pretrained_config(folder).attention.rope

    newer = rope(rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert rope(rope_theta=500.0) == newer == mj.Rope(500.0) != rope()
    with pytest.raises(mj.InputError, match="rope_type must be one of"):
        rope(rope_parameters={"rope_type": "longrope", "rope_theta": 500.0})


def test_absent_and_cut_files_are_named(tmp_path):
    with pytest.raises(mj.InputError, match="no such folder"):
        mj.load_pretrained(tmp_path / "nowhere")
    weights = write(tmp_path, GRANITE_SETTINGS, granite_tensors()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(mj.InputError, match=r"model\.safetensors cannot be read"):
        mj.load_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(mj.InputError, match="pickled weights are not read"):
        mj.load_pretrained(tmp_path)


def test_v4_keeps_its_mtp_block_and_its_float32_state(tmp_path):
    tensors = v4_tensors() | {"layers.0.ffn.gate.bias": np.float32([7.001, 7.002])}
    model = mj.load_pretrained(write(tmp_path, V4_SETTINGS, tensors), dtype=jnp.bfloat16)
    block = model.layers.prefix[0]
    assert block.ffn.experts.up.dtype == jnp.bfloat16
    assert_array_equal(block.ffn.router.bias[...], np.float32([7.001, 7.002]))
    assert_array_equal(model.mtp.block.attention.sink[...], tensors["mtp.0.attn.attn_sink"])
    assert_array_equal(model.mtp.readout.collapse.kernel[...], tensors["mtp.0.hc_head_fn"].T)


def test_v4_fp8_and_fp4_are_dequantised(tmp_path):
    fp8, fp4 = "layers.0.attn.wq_a", "layers.0.ffn.experts.1.w2"
    tensors = v4_tensors() | {
        f"{fp8}.weight": np.full((130, 160), 1.5, ml_dtypes.float8_e4m3fn),
        f"{fp8}.scale": np.float32([[1, 2], [3, 4]]),
        f"{fp4}.weight": np.full((160, 16), 0xF3, np.uint8).view(np.int8),
        f"{fp4}.scale": np.full((160, 1), 128, np.uint8).view(ml_dtypes.float8_e8m0fnu),
    }
    block = mj.load_pretrained(write(tmp_path, V4_SETTINGS, tensors)).layers.prefix[0]
    assert_array_equal(block.attention.query_down.kernel[127:129, 127:129].T, [[1.5, 3], [4.5, 6]])
    assert_array_equal(block.ffn.experts.down[1, :, 0], [3, -12] * 16)

    del tensors[f"{fp8}.scale"]
    with pytest.raises(mj.InputError, match=f"{fp8}.scale is missing"):
        mj.load_pretrained(write(tmp_path, V4_SETTINGS, tensors))
    with pytest.raises(mj.InputError, match=f"1 unused: {fp8}.scale"):
        mj.load_pretrained(
            write(tmp_path, V4_SETTINGS, v4_tensors() | {f"{fp8}.scale": np.ones(1)})
        )
