"""A checkpoint from a stranger reaches nothing outside itself, and ends in no traceback."""

import contextlib
import json
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.cli.console import reporting_errors
from moe_jax.hf import pretrained_config
from moe_jax.hf.origin import TOKENIZER_FILES, read_files
from moe_jax.hf.settings import read_config
from moe_jax.hf.tensors import INDEX, list_tensors
from tests.hf.checkpoints import (
    GRANITE_SETTINGS,
    V4_SETTINGS,
    granite_tensors,
    write,
    write_sharded,
)


@pytest.fixture
def other(tmp_path):
    return write(tmp_path / "other", GRANITE_SETTINGS, granite_tensors())


@pytest.fixture
def sharded(tmp_path):
    shards = {"parts/a[1].safetensors": granite_tensors()}
    return write_sharded(tmp_path / "sharded", GRANITE_SETTINGS, shards)


@pytest.mark.parametrize(
    "shard",
    [
        "../other/model.safetensors",
        "parts/../../other/model.safetensors",
        "..\\other\\model.safetensors",
        "{other}/model.safetensors",
        *("", "a\0.safetensors", None, 7, ["a.safetensors"]),
    ],
)
def test_an_index_names_only_files_inside_its_folder(shard, sharded, other):
    assert list_tensors(sharded).keys() == granite_tensors().keys()
    shard = shard.format(other=other) if isinstance(shard, str) else shard
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
    with pytest.raises(mj.InputError, match=f"{INDEX} names .* inside its folder"):
        mj.load_pretrained(sharded)


@pytest.mark.parametrize("name", ["merges.txt", "config.json", INDEX, "parts"])
def test_a_link_out_of_the_folder_is_refused(name, sharded, tmp_path):
    (sharded / "merges.txt").write_text("private")
    (sharded / name).symlink_to((sharded / name).rename(tmp_path / "sharded-private"))
    with pytest.raises(mj.InputError, match=f"{name}.* is a link to .*sharded-private.*, outside"):
        mj.load_pretrained(sharded)


def test_links_within_a_folder_or_the_hubs_cache_are_followed(tmp_path):
    def link(path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    repository, shared = tmp_path / "models--org--model", tmp_path / "blobs"
    snapshot = repository / "snapshots" / "abc"
    shared.mkdir()
    for file in (shared / "2", tmp_path / "private"):
        file.write_text("text")
    link(repository / "blobs" / "1", "../../blobs/2")
    link(snapshot / "merges.txt", "../../blobs/1")
    link(snapshot / "vocab.json", "merges.txt")
    link(tmp_path / "latest", snapshot)
    expected = {"vocab.json": b"text", "merges.txt": b"text"}
    assert read_files(tmp_path / "latest", TOKENIZER_FILES) == expected

    link(repository / "blobs" / "1", tmp_path / "private")
    with pytest.raises(mj.InputError, match="private, outside"):
        read_files(snapshot, TOKENIZER_FILES)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b"[]", b"{}", b"\xff", b'{"weight_map": 1}'], ids=range(5)
)
def test_a_malformed_file_is_named(name, content, sharded):
    (sharded / name).write_bytes(content)
    with pytest.raises(mj.InputError, match=re.escape(str(sharded / name))):
        mj.load_pretrained(sharded)


ODD = st.sampled_from([None, 0, -1, 10**30, 0.5, float("nan"), True, "x", [], [[1]], {"a": None}])
OPTIONAL = (
    *("rope_scaling", "rope_theta", "quantization_config", "logits_scaling", "layer_types"),
    *("num_nextn_predict_layers", "moe_jax_training", "partial_rotary_factor", "compress_rates"),
)


@settings(max_examples=400)
@given(st.sampled_from([GRANITE_SETTINGS, V4_SETTINGS]), st.data())
def test_any_value_in_a_config_is_read_or_refused(usual, data):
    odd = data.draw(st.dictionaries(st.sampled_from([*usual, *OPTIONAL]), ODD, max_size=2))
    try:
        assert isinstance(read_config("folder", usual | odd), mj.ModelConfig)
    except mj.InputError as error:
        assert str(error).startswith("folder/config.json: ")


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"router.select": "this:s"}, "router.select must be one of"),
        ({"router.score": "this:s"}, "each key of moe_jax_training"),
        ({"router.top_k": 1}, "contradicts the other keys"),
    ],
)
def test_recorded_training_settings_import_nothing_and_change_no_output(recorded, message, other):
    write(other, GRANITE_SETTINGS | {"moe_jax_training": recorded}, granite_tensors())
    with pytest.raises(mj.InputError, match=message):
        pretrained_config(other)


def test_a_name_cannot_drive_the_terminal(caplog, capsys):
    def command():
        logging.getLogger("any.library").warning("Passing over %s", "a\x1b[2J\r.txt")
        raise mj.InputError("b\x9b2J.txt")

    with contextlib.suppress(RuntimeError):  # The exit.
        reporting_errors(command)()
    assert caplog.messages == [r"Passing over a\x1b[2J\r.txt"]
    assert capsys.readouterr().err == "error: b\\x9b2J.txt\n"
