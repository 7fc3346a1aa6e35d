"""Loading by hub id, through the hub's own client."""

import json

import huggingface_hub
import pytest

import moe_jax as mj
from moe_jax.hf import pretrained_config
from moe_jax.hf.files import resolve_revision
from moe_jax.hf.tensors import INDEX, list_tensors
from moe_jax.hf.unused import keep_unused, kept_unused
from moe_jax.train.config.load import load_config
from moe_jax.train.models import first_model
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
from tests.hf.hub import GATED, MODEL, as_a_new_process, stand_in_hub
from tests.train.common import bits, run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def published(hub, tmp_path):
    shards = {"model-1.safetensors": granite_tensors(), "mtp.safetensors": DRAFT}
    folder = write_sharded(tmp_path / "published", WITH_DRAFT, shards)
    for name in ("merges.txt", "tokenizer_config.json", "model-old.safetensors"):
        (folder / name).write_text("{}")
    hub.push(folder)
    return folder


def test_what_the_index_names_is_fetched_and_main_is_resolved_once(hub, published):
    assert bits(mj.load_pretrained(MODEL)) == bits(mj.load_pretrained(published))
    weights = {name for name in hub.downloaded if name.endswith(".safetensors")}
    assert weights == {"model-1.safetensors", "mtp.safetensors"}
    assert hub.resolved == ["main"]


def test_a_branch_or_a_commit_is_loaded(hub, published, tmp_path):
    halved = {name: tensor / 2 for name, tensor in granite_tensors().items()}
    early = write(tmp_path / "early", GRANITE_SETTINGS, halved)
    commit, expected = hub.push(early, "step5000"), bits(mj.load_pretrained(early))
    assert bits(mj.load_pretrained(MODEL, revision="step5000")) == expected
    assert bits(mj.load_pretrained(MODEL, revision=commit)) == expected
    assert hub.resolved == ["step5000"]
    assert bits(mj.load_pretrained(MODEL)) != expected
    hub.push(early)
    assert resolve_revision(MODEL) == commit
    with pytest.raises(mj.InputError, match="Invalid rev id: step1"):
        mj.load_pretrained(MODEL, revision="step1")
    with pytest.raises(mj.InputError, match="only a hub model has a revision"):
        mj.load_pretrained(early, revision="main")


def test_a_gated_or_private_model_says_to_log_in(hub, published):
    hub.is_gated = True
    with pytest.raises(mj.InputError, match=f"{GATED} .*hf auth login"):
        mj.load_pretrained(MODEL)
    with pytest.raises(mj.InputError, match="hf auth login"):
        mj.load_pretrained("org/private")


def test_offline_a_cache_without_the_optional_files_is_enough(hub, published, monkeypatch):
    needed = ["config.json", INDEX, "model-1.safetensors", "mtp.safetensors", "tokenizer*"]
    snapshot = huggingface_hub.snapshot_download(MODEL, allow_patterns=needed)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = mj.load_pretrained(MODEL)
    assert list(model.origin.files) == ["tokenizer_config.json"]
    assert bits(model) == bits(mj.load_pretrained(snapshot))  # Its files are links into blobs/.

    list_tensors(snapshot)[next(iter(DRAFT))].file.unlink()
    as_a_new_process()
    with pytest.raises(mj.InputError, match=r"mtp\.safetensors is missing"):
        mj.load_pretrained(MODEL)
    with pytest.raises(mj.InputError, match=r"local cache.*unset HF_HUB_OFFLINE"):
        mj.load_pretrained("org/other")


def test_what_cannot_be_loaded_is_refused_before_its_weights_come(hub, published):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "../other/model.safetensors"}}
    (published / INDEX).write_text(json.dumps(index))
    hub.push(published)
    with pytest.raises(mj.InputError, match="inside its folder"):
        mj.load_pretrained(MODEL)
    hub.push(write(published, GRANITE_SETTINGS | {"hidden_act": "gelu"}, granite_tensors()))
    with pytest.raises(mj.InputError, match="hidden_act"):
        mj.load_pretrained(MODEL)
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


@pytest.mark.parametrize("has_mtp", [True, False])
@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_config_needs_no_weights(is_sharded, has_mtp, hub, tmp_path):
    settings = V4_SETTINGS | {"num_nextn_predict_layers": 1}
    tensors = {name: x for name, x in v4_tensors().items() if has_mtp or "mtp" not in name}
    if is_sharded:
        folder = write_sharded(tmp_path / "v4", settings, {"a.safetensors": tensors})
    else:
        folder = write(tmp_path / "v4", settings, tensors)
    hub.push(folder)
    assert pretrained_config(MODEL).mtp == pretrained_config(folder).mtp == has_mtp
    assert set(hub.downloaded) <= {"config.json", INDEX}

    for file in folder.glob("*.safetensors*"):
        file.unlink()
    hub.push(folder)
    assert pretrained_config(MODEL).mtp and pretrained_config(folder).mtp


def test_a_runs_copy_of_a_draft_needs_no_other_shard_and_shows_damage(hub, published, tmp_path):
    copy = tmp_path / "unused.safetensors"
    arguments = MODEL, None, pretrained_config(MODEL), copy
    assert kept_unused(*arguments, WITH_DRAFT).unused.keys() == DRAFT.keys()  # From the source.
    keep_unused(*arguments)
    assert "model-1.safetensors" not in hub.downloaded
    assert {tensor.file for tensor in kept_unused(*arguments, WITH_DRAFT).unused.values()} == {copy}
    content = copy.read_bytes()
    copy.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(mj.InputError, match=r"unused\.safetensors is damaged"):
        kept_unused(*arguments, WITH_DRAFT)


def test_a_runs_config_has_the_commit_that_was_resolved_once(hub, published):
    commit = hub.push(published, "step5000")
    config, _ = load_config("lora", [f"model.pretrained={MODEL}", "model.revision=step5000"])
    first_model(config)
    assert (config.revision, hub.resolved) == (commit, ["step5000"])


def test_a_plan_downloads_only_the_config(hub, published):
    (published / "tokenizer.json").write_text("{}")
    hub.push(published)
    assert "v5p" in run("plan", "lora", f"model.pretrained={MODEL}", "train.seq_len=16")
    assert hub.downloaded == ["config.json"]
