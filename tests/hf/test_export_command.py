import dataclasses
import json
import shutil

import numpy as np
import pytest

import moe_jax as mj
from moe_jax.hf.fit import fitting_settings
from moe_jax.hf.origin import Origin
from moe_jax.hf.tensors import list_tensors
from moe_jax.train.config.load import load_config
from moe_jax.train.models import trained_model
from moe_jax.train.run_folder import RunFolder
from tests.helpers import GROUPED, assert_close, random_tokens, randomized, tiny_model
from tests.hf.checkpoints import DRAFT, GRANITE_SETTINGS, WITH_DRAFT, granite_tensors, write
from tests.train.common import STORED, TEXT, bits, refusal, run

TOKENS = random_tokens(0, 1, 8)
GENERATION = "generation_config.json"


def test_a_checkpoint_that_only_its_own_settings_describe_is_exported(tmp_path):
    """GLM without a shared expert: no config.json that is written from scratch has that."""
    router = mj.RouterConfig(4, 2, score="sigmoid", bias_update="sign")
    shared = dataclasses.replace(GROUPED, vocab_size=256, router=router, shared_experts=1)
    config = dataclasses.replace(shared, shared_experts=0)
    with pytest.raises(mj.InputError, match="no family"):
        fitting_settings(config, {})
    model = randomized(lambda rngs: mj.Decoder(config, rngs=rngs))
    model.origin = Origin(fitting_settings(shared, {}) | {"n_shared_experts": 0}, {})
    mj.save_pretrained(model, tmp_path / "in")
    assert "glm4_moe" in run("export", tmp_path / "in", "--out", tmp_path / "out")
    assert bits(mj.load_pretrained(tmp_path / "out")) == bits(model)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """An export of a trained model with tied embeddings, and the run's own logits."""
    folder = tmp_path_factory.mktemp("tied")
    settings = WITH_DRAFT | {"max_position_embeddings": 8}
    base = write(folder / "base", settings, granite_tensors() | DRAFT)
    (folder / "text.txt").write_text(TEXT)
    source = f"model.pretrained={base}", f"data.path={folder / 'text.txt'}", "data.held_out=0"
    short = "train={steps: 2, seq_len: 16, learning_rate: 0.01, sample_tokens: 0, remat: false}"
    router = "model.router={top_k: 1, bias_rate: 0.5}"
    run("train", *source, short, router, "--out", folder / "run")
    shutil.rmtree(base)
    run("export", folder / "run", "--out", folder / "export")
    trained = RunFolder(folder / "run")
    return folder / "export", trained_model(trained, trained.config())(TOKENS)[0]


def test_trained_embeddings_stay_tied(tied):
    export, logits = tied
    tensors, name = list_tensors(export), "model.embed_tokens.weight"
    assert json.loads((export / "config.json").read_text())["tie_word_embeddings"]
    assert "lm_head.weight" not in tensors
    assert not np.array_equal(tensors[name].read(), granite_tensors()[name])
    assert_close(mj.load_pretrained(export)(TOKENS)[0], logits)


def test_the_export_has_the_runs_length_its_router_and_the_draft_layer(tied):
    export, _ = tied
    settings = json.loads((export / "config.json").read_text())
    assert (settings["max_position_embeddings"], settings["num_nextn_predict_layers"]) == (16, 1)
    for name, tensor in DRAFT.items():
        np.testing.assert_array_equal(list_tensors(export)[name].read(), tensor)
    again, _ = load_config(None, [f"model.pretrained={export}"])
    assert again.model == RunFolder(export.with_name("run")).config().model


def test_a_top_1_router_learns_from_the_next_token_alone(tied):
    name = "model.layers.1.block_sparse_moe.router.layer.weight"
    assert np.abs(list_tensors(tied[0])[name].read() - granite_tensors()[name]).max() > 1e-3


def test_trained_embeddings_stay_tied_in_transformers(tied):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    export, logits = tied
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model(torch.tensor(TOKENS).long()).logits.detach().numpy(), logits)


@pytest.mark.parametrize("name", ["v1_qwen3", "v1_lora"])
def test_a_run_of_format_1_is_exported(name, tmp_path):
    stored = RunFolder(shutil.copytree(STORED / name, tmp_path / name))
    run("export", stored.path, "--out", tmp_path / "export")
    expected = trained_model(stored, stored.config())(TOKENS)[0]
    assert_close(mj.load_pretrained(tmp_path / "export")(TOKENS)[0], expected)


def test_a_bucket_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "URL" in refusal("export", STORED / "v1_lora", "--out", "gs://bucket/model")
    with pytest.raises(mj.InputError, match="is a URL"):
        mj.save_pretrained(tiny_model(), "s3://bucket/model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"bos_token_id": 1, "eos_token_id": [2, 7], "pad_token_id": None}),
        ({GENERATION: b'{"eos_token_id": [3], "top_k": 5}'}, {"eos_token_id": [3, 7], "top_k": 5}),
    ],
)
def test_stop_tokens_join_those_that_are_listed(files, expected):
    origin = Origin({"bos_token_id": 1, "eos_token_id": 2}, files).stopping_at([7])
    assert origin.settings["eos_token_id"] == [2, 7]
    assert json.loads(origin.files[GENERATION]) == expected


def test_a_checkpoint_comes_before_a_shipped_config_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "deepseek_v3", GRANITE_SETTINGS, granite_tensors())
    assert "granitemoe" in run("export", "deepseek_v3", "--out", "out")
