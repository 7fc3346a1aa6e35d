import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

import moe_jax as mj
from moe_jax.hf import writing
from moe_jax.hf.tensors import list_tensors
from tests.helpers import GROUPED, V4, assert_close, random_tokens, randomized, tiny_model
from tests.hf.checkpoints import (
    DRAFT,
    GRANITE_SETTINGS,
    V4_SETTINGS,
    WITH_DRAFT,
    granite_tensors,
    v4_tensors,
    write,
    write_sharded,
)
from tests.sharding.common import mesh_of

QWEN3 = dataclasses.replace(GROUPED, router=mj.RouterConfig(4, 2, jitter=0.1, z_loss=0.1))


def stored(folder):
    return {
        name: (t.dtype, t.shape, t.read().tobytes()) for name, t in list_tensors(folder).items()
    }


@pytest.fixture
def granite(tmp_path):
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in granite_tensors().items()}
    folder = write(tmp_path / "granite", GRANITE_SETTINGS, tensors)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


@pytest.mark.parametrize(
    ("dtype", "mesh"), [("float32", "fsdp=2 expert=2 tensor=2"), ("bfloat16", "")]
)
def test_load_then_save_gives_the_same_bits(dtype, mesh, granite, tmp_path):
    with mesh_of(mesh)[0]:
        mj.save_pretrained(
            mj.load_pretrained(granite, dtype=dtype), tmp_path / "out", shard_bytes=5000
        )
    assert stored(tmp_path / "out") == stored(granite)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "{{ messages }}"


def test_changed_weights_are_rounded_only_on_request(granite, tmp_path):
    model = mj.load_pretrained(granite)
    model.readout.norm.gain[...] += 1e-4
    mj.save_pretrained(model, tmp_path / "exact")
    assert_close(jax.tree.leaves(mj.load_pretrained(tmp_path / "exact")), jax.tree.leaves(model), 0)
    mj.save_pretrained(model, tmp_path / "narrow", dtype=jnp.bfloat16)
    assert {dtype for dtype, *_ in stored(tmp_path / "narrow").values()} == {"BF16"}


def test_the_expert_bias_and_the_mtp_block_survive_a_narrow_export(tmp_path):
    bias = {"layers.0.ffn.gate.bias": np.float32([7.001, 7.002])}
    source = write(tmp_path / "v4", V4_SETTINGS, v4_tensors() | bias)
    mj.save_pretrained(mj.load_pretrained(source), tmp_path / "out", dtype=jnp.bfloat16)
    assert stored(tmp_path / "out").keys() == stored(source).keys()
    assert_array_equal(
        mj.load_pretrained(tmp_path / "out").layers.prefix[0].ffn.router.bias[...], *bias.values()
    )


@pytest.mark.parametrize(("config", "family"), [(QWEN3, "qwen3_moe"), (V4, "deepseek_v4")])
def test_a_new_model_takes_the_family_that_fits(config, family, tmp_path):
    mj.save_pretrained(tiny_model(config), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    loaded = mj.load_pretrained(tmp_path)
    assert_close(jax.tree.leaves(loaded), jax.tree.leaves(tiny_model(config)), 0)
    assert loaded.config.layer_specs() == config.layer_specs()  # With every loss.
    assert loaded.config.mtp_loss == config.mtp_loss


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"router": GROUPED.router}, "qwen3_moe: router.bias_update is 'sign', where it has None"),
        ({"router": mj.RouterConfig(4, 2, capacity=mj.Capacity())}, "router.capacity is"),
        ({"logit_scale": 2.0}, "logit_scale is 2.0, where it has 1.0"),
    ],
)
def test_a_model_that_fits_no_family_is_refused(changes, message, tmp_path):
    config = dataclasses.replace(QWEN3, **changes)
    with pytest.raises(mj.InputError, match=message):
        mj.save_pretrained(randomized(lambda rngs: mj.Decoder(config, rngs=rngs)), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_or_left_half_written(granite, monkeypatch):
    model, before = tiny_model(QWEN3), stored(granite)
    with pytest.raises(mj.InputError, match="is not empty"):
        mj.save_pretrained(model, granite)

    def fill_the_disk(shard, file, write=writing.save_file, **options):
        write(shard, file, **options)
        if file.name == "2":
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writing, "save_file", fill_the_disk)
        for folder in (granite, granite.with_name("new")):
            with pytest.raises(OSError, match="No space"):
                mj.save_pretrained(model, folder, overwrite=True, shard_bytes=2000)
    assert (stored(granite), list(granite.parent.iterdir())) == (before, [granite])

    mj.save_pretrained(model, granite, overwrite=True)
    assert mj.load_pretrained(granite).config.vocab_size == 61
    (granite / "mine.safetensors").write_text("mine")
    monkeypatch.chdir(granite)
    with pytest.raises(mj.InputError, match="working directory"):
        mj.save_pretrained(model, ".", overwrite=True)
    monkeypatch.undo()
    with pytest.raises(mj.InputError, match=r"mine\.safetensors is no part of a checkpoint"):
        mj.save_pretrained(model, granite, overwrite=True)


def test_block_fp8_in_deepseek_v3s_spelling(tmp_path):
    name, settings = "model.layers.0.self_attn.q_proj.weight", dict(GRANITE_SETTINGS)
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [10, 8]}
    tensors = granite_tensors()
    codes, scales = tensors[name].astype(ml_dtypes.float8_e4m3fn), np.float32([[1, 2], [3, 4]])
    folder = write(tmp_path / "fp8", settings, tensors | {name: codes, f"{name}_scale_inv": scales})
    mj.save_pretrained(mj.load_pretrained(folder), tmp_path / "plain")
    expected = codes.astype(np.float32) * np.kron(scales, np.ones((10, 8), np.float32))[:16]
    assert_array_equal(list_tensors(tmp_path / "plain")[name].read(), expected)
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    by_hand = write(tmp_path / "by_hand", GRANITE_SETTINGS, tensors | {name: expected})
    tokens = random_tokens(0, 1, 8)
    assert_array_equal(*(mj.load_pretrained(source)(tokens)[0] for source in (folder, by_hand)))


def test_a_draft_layer_outlives_exports_onto_its_own_folder(tmp_path, caplog):
    shards = {"model-1.safetensors": granite_tensors(), "mtp.safetensors": DRAFT}
    before = stored(folder := write_sharded(tmp_path / "glm", WITH_DRAFT, shards))
    model = mj.load_pretrained(folder)
    assert "model.layers.2.*" in caplog.text
    for _ in range(2):
        mj.save_pretrained(model, folder, overwrite=True)
        assert stored(folder) == before
    shutil.rmtree(folder)
    mj.save_pretrained(model, folder)
    assert stored(folder) == before
    assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 1


def test_a_draft_layer_is_not_read_from_a_file_that_was_rewritten_in_place(tmp_path):
    model = mj.load_pretrained(write(tmp_path / "in", WITH_DRAFT, granite_tensors() | DRAFT))
    (tmp_path / "in" / "model.safetensors").write_bytes(b"")
    with pytest.raises(mj.InputError, match="was rewritten since it was loaded"):
        mj.save_pretrained(model, tmp_path / "out")
    model.origin.unused.clear()
    mj.save_pretrained(model, tmp_path / "out")
    assert stored(tmp_path / "out").keys() == granite_tensors().keys()
    assert not mj.load_pretrained(tmp_path / "out").origin.settings["num_nextn_predict_layers"]


def test_dspark_is_carried_over_dequantised(tmp_path):
    settings = V4_SETTINGS | {"num_nextn_predict_layers": 3, "dspark_block_size": 5}
    plain = v4_tensors() | {"mtp.2.markov_head.head.weight": np.ones((20, 4), np.float32)}
    quantised = {
        "mtp.0.main_proj.weight": np.full((2, 2), 1.5, ml_dtypes.float8_e4m3fn),
        "mtp.0.main_proj.scale": np.float32([[2]]),
    }
    model = mj.load_pretrained(write(tmp_path / "in", settings, plain | quantised))
    mj.save_pretrained(model, tmp_path / "out")
    plain["mtp.0.main_proj.weight"] = np.full((2, 2), 3, np.float32)
    assert model.mtp is None
    assert stored(tmp_path / "out") == stored(write(tmp_path / "expected", settings, plain))
    assert json.loads((tmp_path / "out" / "config.json").read_text()).items() >= settings.items()


def test_a_tied_head_is_stored_for_servers_that_do_not_tie_it(tmp_path):
    mj.save_pretrained(tiny_model(dataclasses.replace(QWEN3, tie_embeddings=True)), tmp_path)
    assert stored(tmp_path)["lm_head.weight"] == stored(tmp_path)["model.embed_tokens.weight"]
    assert mj.load_pretrained(tmp_path).head is None


@pytest.mark.parametrize(
    ("value", "message"),
    [(1e5, "reaches 100000, which float16 cannot hold"), (np.nan, "holds NaN or infinity")],
)
def test_no_weight_is_written_that_is_not_finite(value, message, granite):
    model = mj.load_pretrained(granite)
    model.readout.norm.gain[...] = model.readout.norm.gain[...].at[3].set(value)
    with pytest.raises(mj.InputError, match=f"tensor model.norm.weight {message}"):
        mj.save_pretrained(model, granite.with_name("out"), dtype=jnp.float16)
    assert list(granite.parent.iterdir()) == [granite]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "vocab.json"], "it holds no weights"),
        (["config.json", "model.safetensors/mine"], "it holds no weights"),
        (["model.safetensors"], "it holds no config.json"),
        (["config.json", "model.safetensors", "vocab.json/mine"], "vocab.json is no part"),
        (["config.json", "model.safetensors", "model-1-of-2.safetensors"], "2.safetensors is no"),
    ],
)
def test_only_a_checkpoint_is_overwritten(names, message, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with pytest.raises(mj.InputError, match=message):
        mj.save_pretrained(tiny_model(QWEN3), tmp_path, overwrite=True)
    assert all((tmp_path / name).read_text() == "mine" for name in names)


def memory_beyond_the_model(source, target):
    def mebibytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024

    for _ in range(2):  # The first pass also compiles.
        model = None
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = mebibytes("VmRSS")
        model = mj.load_pretrained(source, dtype=jnp.bfloat16)
        mj.save_pretrained(model, target, shard_bytes=2**23, overwrite=True)
    return mebibytes("VmHWM") - before - sum(x.nbytes for x in jax.tree.leaves(model)) / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_and_saving_hold_little_beyond_the_model(tmp_path):
    """The model is 288 MiB, and each of its three stacks of experts a third of that."""
    config = dataclasses.replace(QWEN3, d_model=512, d_expert=1024, num_layers=24)
    shapes = jax.eval_shape(lambda: mj.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    mj.save_pretrained(jax.tree.map(jnp.ones_like, shapes), tmp_path / "in")
    program = f"import sys, {__name__} as m; print(m.memory_beyond_the_model(*sys.argv[1:]))"
    command = [sys.executable, "-c", program, tmp_path / "in", tmp_path / "out"]
    optimised = os.environ | {"XLA_FLAGS": ""}  # This one spends its time running, not compiling.
    assert float(subprocess.check_output(command, env=optimised, timeout=300)) < 64
