"""compressed-tensors checkpoints, built from that format's definition."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moe_jax as mj
from tests.hf.checkpoints import GRANITE_SETTINGS, granite_tensors, write

NAME = "model.layers.0.self_attn.k_proj.weight"
CODES = np.random.default_rng(0).integers(-8, 8, (8, 16))
STRATEGIES = {
    "tensor": ({}, (8, 16)),
    "channel": ({}, (1, 16)),
    "group": ({"group_size": 4}, (1, 4)),
    "block": ({"block_structure": [6, 10]}, (6, 10)),
}


def packed(bits):
    fields = (CODES + 2 ** (bits - 1)).reshape(8, -1, 32 // bits) << np.arange(0, 32, bits)
    return {f"{NAME}_packed": fields.sum(-1).astype(np.int32), f"{NAME}_shape": np.int64([8, 16])}


FORMATS = {
    ("float-quantized", 8): {NAME: CODES.astype(ml_dtypes.float8_e4m3fn)},
    ("int-quantized", 8): {NAME: CODES.astype(np.int8)},
    ("pack-quantized", 4): packed(4),
    ("pack-quantized", 8): packed(8),
}


def checkpoint(folder, format, weights, tensors):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    others = {name: tensor for name, tensor in granite_tensors().items() if name != NAME}
    return write(folder, GRANITE_SETTINGS | {"quantization_config": config}, others | tensors)


@pytest.mark.parametrize(
    ("format", "bits", "strategy"),
    [
        *(("float-quantized", 8, strategy) for strategy in ("tensor", "channel", "block")),
        ("int-quantized", 8, "channel"),
        ("pack-quantized", 4, "group"),
        ("pack-quantized", 8, "channel"),
    ],
)
def test_codes_are_multiplied_by_their_scales(format, bits, strategy, tmp_path):
    options, (rows, columns) = STRATEGIES[strategy]
    scales = np.random.default_rng(1).random((-(-8 // rows), -(-16 // columns)), np.float32)
    tensors = FORMATS[format, bits] | {NAME.replace("weight", "input_scale"): np.ones(1)}
    tensors[f"{NAME}_scale"] = scales[0] if strategy == "tensor" else scales
    weights = {"strategy": strategy, "num_bits": bits, **options}
    model = mj.load_pretrained(checkpoint(tmp_path, format, weights, tensors))
    expected = np.float32(CODES) * np.kron(scales, np.ones((rows, columns), np.float32))[:8, :16]
    assert_array_equal(model.layers.period[0].attention.key.kernel[0], expected.T)


@pytest.mark.parametrize(
    ("format", "weights", "scales", "message"),
    [
        ("nvfp4-pack-quantized", {}, (8, 1), "quantization_config.format must be one of"),
        ("int-quantized", {"symmetric": False}, (8, 1), "weights.symmetric must be"),
        ("int-quantized", {}, (1, 8), r"weight_scale has shape \(1, 8\), expected \(8, 1\)"),
    ],
)
def test_another_scheme_is_refused(format, weights, scales, message, tmp_path):
    tensors = {NAME: CODES.astype(np.int8), f"{NAME}_scale": np.ones(scales)}
    with pytest.raises(mj.InputError, match=message):
        mj.load_pretrained(checkpoint(tmp_path, format, {"strategy": "channel"} | weights, tensors))
