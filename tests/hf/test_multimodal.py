"""The text model of a multimodal checkpoint, and what an export keeps of the rest."""

import dataclasses
import json
import shutil

import chex
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.hf import pretrained_config
from moe_jax.hf.tensors import list_tensors
from tests.helpers import normal
from tests.hf.checkpoints import GRANITE_SETTINGS, granite_tensors, write
from tests.train.common import TEXT, refusal, run

WHOLE = {"model_type": "seer", "vision_config": {"depth": 1}, "text_config": GRANITE_SETTINGS}
OTHERS = {
    "model.visual.proj.weight": normal(0, 3, 5).astype(ml_dtypes.bfloat16),
    "model.visual.rotary_emb.inv_freq": normal(1, 4),
    "audio.input_max": np.array(1.5, np.float32),
    "audio.mask": np.array([True, False]),
    "mtp.fc.weight": normal(2, 4, 4),
}
FILES = {"preprocessor_config.json": b'{"size": 7}', "processing_seer.py": b"", "LICENSE": b"MIT"}
STARTS = ["language_model.model.", "model.language_model.", "model."]


def multimodal(folder, start=STARTS[1], settings=WHOLE, tensors=None):
    text = {k.replace("model.", start, 1): x for k, x in (tensors or granite_tensors()).items()}
    write(folder, settings, text | OTHERS)
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def tensors_of(folder):
    return {name: tensor.read() for name, tensor in list_tensors(folder).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_has_the_rest(folder):
    found = tensors_of(folder)
    chex.assert_trees_all_equal({name: found[name] for name in OTHERS}, OTHERS, strict=True)
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    assert settings_of(folder) | {"text_config": GRANITE_SETTINGS} == WHOLE


@pytest.mark.parametrize("start", STARTS)
def test_the_text_model_loads_and_all_is_exported_as_it_was(start, tmp_path):
    model = mj.load_pretrained(multimodal(tmp_path / "in", start))
    plain = mj.load_pretrained(write(tmp_path / "plain", GRANITE_SETTINGS, granite_tensors()))
    chex.assert_trees_all_equal(nnx.state(model), nnx.state(plain))
    for _ in range(2):
        mj.save_pretrained(model, tmp_path / "out", overwrite=True)
    assert_has_the_rest(tmp_path / "out")
    chex.assert_trees_all_equal(tensors_of(tmp_path / "out"), tensors_of(tmp_path / "in"))
    assert settings_of(tmp_path / "out")["text_config"].items() >= GRANITE_SETTINGS.items()


def test_a_run_exports_the_rest_after_the_checkpoint_is_gone(tmp_path):
    base, out = multimodal(tmp_path / "base"), tmp_path / "out"
    before = tensors_of(base)
    (tmp_path / "text.txt").write_text(TEXT)
    source = f"model.pretrained={base}", f"data.path={tmp_path / 'text.txt'}", "data.held_out=0"
    short = "train={steps: 1, seq_len: 16, sample_tokens: 0, remat: false, tensorboard: false}"
    run("train", *source, short, "model.router.top_k=3", "--out", tmp_path / "run")
    shutil.rmtree(base)
    assert "a seer checkpoint" in run("export", tmp_path / "run", "--out", out)
    assert_has_the_rest(out)
    after, name = tensors_of(out), "model.language_model.embed_tokens.weight"
    assert after.keys() == before.keys()
    assert not np.array_equal(after[name], before[name])
    assert pretrained_config(out).router.top_k == 3

    (out / "LICENSE").write_text("The user's own")
    assert "LICENSE is no part" in refusal("export", tmp_path / "run", "--out", out, "--overwrite")
    (tmp_path / "run" / "unused.safetensors").unlink()
    assert "the rest of the model" in refusal("export", tmp_path / "run", "--out", tmp_path / "new")


def test_a_stray_tensor_of_the_text_model_is_still_an_error(tmp_path):
    tensors = granite_tensors() | {"model.stray.weight": normal(0, 2)}
    with pytest.raises(mj.InputError, match=r"1 unused: model\.language_model\.stray"):
        mj.load_pretrained(multimodal(tmp_path, tensors=tensors))


@pytest.mark.parametrize("place", ["beside", "inside"])
def test_int4_experts_are_read_and_exported_plain(place, tmp_path):
    """As Kimi-K2.5 has them: eight codes to an int32, and a bfloat16 scale for each group."""
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    codes = np.random.default_rng(0).integers(-8, 8, (4, 24, 16))
    scales = normal(0, 4, 24, 2).astype(ml_dtypes.bfloat16)
    packed = ((codes + 8).reshape(4, 24, 2, 8) << np.arange(0, 32, 4)).sum(-1).astype(np.int32)
    tensors = {key: x for key, x in granite_tensors().items() if key != name}
    tensors |= {f"{name}_packed": packed, f"{name}_scale": scales}
    tensors[f"{name}_shape"] = np.int32(codes.shape)
    groups = {"group_0": {"weights": {"strategy": "group", "group_size": 8, "num_bits": 4}}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    key = {"quantization_config": scheme | {"config_groups": groups}}
    settings = WHOLE | (key if place == "beside" else {"text_config": GRANITE_SETTINGS | key})
    run(
        "export",
        multimodal(tmp_path / "in", STARTS[0], settings, tensors),
        "--out",
        tmp_path / "out",
    )
    assert_has_the_rest(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    expected = np.float32(codes) * np.float32(scales).repeat(8, -1)
    np.testing.assert_array_equal(tensors_of(tmp_path / "out")[f"language_model.{name}"], expected)


def test_a_text_model_that_became_another_family_is_exported_alone(tmp_path, caplog):
    config = pretrained_config(multimodal(tmp_path / "in"))
    attention = dataclasses.replace(config.attention, scale=None, window=4)
    model = mj.load_pretrained(
        tmp_path / "in", config=dataclasses.replace(config, attention=attention)
    )
    mj.save_pretrained(model, tmp_path / "out")
    assert "the text model alone" in caplog.text
    assert settings_of(tmp_path / "out")["model_type"] == "mixtral"
    chex.assert_trees_all_equal(nnx.state(mj.load_pretrained(tmp_path / "out")), nnx.state(model))


def test_a_layer_that_the_config_leaves_out_is_not_taken_for_a_draft(tmp_path):
    write(tmp_path, GRANITE_SETTINGS | {"num_nextn_predict_layers": 1}, granite_tensors())
    shorter = dataclasses.replace(pretrained_config(tmp_path), num_layers=1)
    with pytest.raises(mj.InputError, match=r"unused: model\.layers\.1\."):
        mj.load_pretrained(tmp_path, config=shorter)
