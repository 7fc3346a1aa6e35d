"""Whole runs, through the command."""

import json
import shutil

import filelock
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.data.packing.corpus import Batch
from moe_jax.train.config.load import load_config
from moe_jax.train.loop import trainer
from moe_jax.train.models import first_model
from moe_jax.train.step import initial_state, make_step
from tests.helpers import assert_close, random_tokens
from tests.hf.checkpoints import GRANITE_SETTINGS, granite_tensors, write
from tests.train.common import (
    TEXT,
    TINY,
    assert_same_run,
    metrics,
    refusal,
    run,
    weights,
    word_tokenizer,
)

NOISY = (
    *TINY,
    "model.router.jitter=0.1",
    "model.router.bias_update=sign",
    "train.checkpoint_every=2",
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three steps are an epoch."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(TEXT)
    return f"data.path={path}"


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    run("train", *NOISY, data, "--out", out)
    return out


def test_the_log(finished):
    lines = metrics(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert ["eval_loss" in line for line in lines] == [False] * 5 + [True]
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert len(lines[0]["overload"]) == 2


def test_one_and_four_micro_batches_agree(data, finished, tmp_path):
    run("train", *NOISY, data, "train.accumulation=4", "--out", tmp_path)
    assert_close(metrics(tmp_path), metrics(finished))


def test_an_interrupted_run_resumes_bit_for_bit(data, finished, tmp_path):
    def interrupt(line):
        if line["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer.train(*load_config(None, [*NOISY, data]), tmp_path, on_step=interrupt)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    (tmp_path / "checkpoints" / "4.orbax-checkpoint-tmp").mkdir()

    assert "resuming after step 2" in run("train", *NOISY, data, "--out", tmp_path)
    assert_same_run(tmp_path, finished)


def test_another_run_in_the_same_folder_is_refused(data, finished, tmp_path):
    out, other = shutil.copytree(finished, tmp_path / "run"), tmp_path / "other.txt"
    other.write_text(TEXT.upper())
    command = "train", *NOISY, data, "--out", out
    assert "model.d_expert was 8 and is now 4" in refusal(*command, "model.d_expert=4")
    assert "the data (data.path" in refusal(*command, f"data.path={other}")
    assert "past train.steps=2" in refusal(*command, "train.steps=2")
    with filelock.FileLock(out / ".lock"):
        assert "another process" in refusal(*command)
    assert "learning_rate was 0.003 and is now 0.001" in refusal(
        *command, "train.learning_rate=1e-3"
    )
    assert "d_expert was 8" in refusal(*command, "model.d_expert=4", "--retune")
    run(*command)
    assert metrics(out) == metrics(finished)

    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(record | {"format_version": 2}))
    assert "format_version 2" in refusal(*command)
    (out / "run.json").unlink()
    assert "not from a moe-jax run" in refusal(*command)


def test_eval_and_generate_read_a_run(finished):
    assert f"loss {metrics(finished)[-1]['eval_loss']:.6f} " in run("eval", finished)
    output = run("generate", finished, "--prompt", "line", "--prompt", "[b]", "--max-new-tokens", 4)
    assert [text[:3] for text in output.split("\n---\n")] == ["lin", "[b]"]
    assert "has its own model" in refusal("eval", finished, "model.d_model=32")
    assert "name a model" in refusal("eval")


def test_an_earlier_checkpoint_is_read_by_its_path(finished, tmp_path):
    shutil.rmtree(shutil.copytree(finished, tmp_path / "run") / "checkpoints" / "6")
    earlier = run("eval", finished / "checkpoints" / "4")
    assert earlier == run("eval", tmp_path / "run") != run("eval", finished)
    assert "5 is no checkpoint" in refusal("eval", finished / "checkpoints" / "5")


def test_the_step_compiles_once_donates_and_keeps_float32_weights():
    options = "train.dtype=bfloat16", "train.remat=true", "model.router.bias_rate=0.25"
    config, _ = load_config(None, [*NOISY, *options])
    first, step = initial_state(first_model(config), config.train), make_step(config.train)
    batch = Batch(random_tokens(0, 4, 24), np.ones((4, 24), np.int32))
    state, _ = step(first, batch, np.int32(0))
    assert jax.tree.leaves(first)[0].is_deleted()
    (bias,) = jax.tree.leaves(nnx.state(state.model, mj.ExpertBias))
    assert {-0.25, 0.25} <= set(bias.ravel().tolist()) <= {-0.25, 0, 0.25}
    state, _ = step(state, batch, np.int32(1))
    assert step._cache_size() == 1
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.model)} == {"float32"}


def test_a_pretrained_model_is_scored_by_rows_and_fine_tuned(data, tmp_path, caplog):
    folder = write(tmp_path / "model", GRANITE_SETTINGS, granite_tensors())
    tokens = np.frombuffer(TEXT.encode()[:32], np.uint8).reshape(2, 16)
    logits, _ = mj.load_pretrained(folder)(tokens)
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits[:, :-1], tokens[:, 1:].astype(int)
    )
    lines = run("eval", folder, data, "train.seq_len=16", "--rows", 2).splitlines()
    assert_close(np.array([float(line.split()[-1]) for line in lines[:2]]), losses.mean(1))

    frozen = "train.learning_rate=0", "train.steps=1", "train.seq_len=16", "train.sample_tokens=0"
    run("train", f"model.pretrained={folder}", data, *frozen, "--out", tmp_path / "run")
    assert_close(weights(tmp_path / "run"), jax.tree.leaves(mj.load_pretrained(folder)), 0)
    assert "cannot be exported" not in caplog.text


def test_a_run_keeps_its_tokenizer(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "tokenizer", 50)
    (tmp_path / "a.jsonl").write_text('{"text": "w2 w3 w4 w5 w6"}\n' * 30)
    source = f"data.path={tmp_path / 'a.jsonl'}", f"data.tokenizer={tokenizer}"
    run(
        "train",
        *TINY,
        *source,
        "train.steps=60",
        "train.learning_rate=0.02",
        "--out",
        tmp_path / "run",
    )
    shutil.rmtree(tokenizer)
    assert run("generate", tmp_path / "run", "--prompt", "w2 w3") == "w2 w3 w4 w5 w6\n"


@pytest.mark.parametrize(
    "router",
    [
        "{select: sinkhorn, capacity: {factor: 1, priority: random}, zero_experts: 2}",
        "{score: 'jax.nn:sigmoid', bias_update: micro_batch_quantile, loss_scope: micro_batch}",
    ],
)
def test_other_routers_train_from_a_config(router, data, tmp_path, caplog):
    options = f"model.router={router}", "model.hash_layers=1", "train.accumulation=2"
    run("train", *TINY, data, *options, "--out", tmp_path)
    lines = metrics(tmp_path)
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert (max(lines[0]["dropped_share"]) > 0) == ("capacity" in router)
    assert "This run cannot be exported" in caplog.text


@pytest.mark.slow
def test_tiny_v4_trains_on_the_standard_library_and_prints_a_sample(tmp_path):
    short = "train.steps=3", "train.seq_len=64", "train.batch_size=2", "train.sample_tokens=5"
    small = "model.num_layers=2", "data.max_held_out_tokens=1024"
    assert "Sample:\nThe" in run("train", "v4_tiny", *short, *small, "--out", tmp_path)
    last = metrics(tmp_path)[-1]
    assert min(last["mtp_loss"], last["indexer_loss"]) > 0
    assert 0 < last["indexer_captured"] < 1
