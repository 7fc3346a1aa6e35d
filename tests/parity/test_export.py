"""What moe_jax writes, as transformers reads it."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moe_jax as mj
from moe_jax.data.files.records import Conversation
from moe_jax.data.tokenizing.tokenizer import load_tokenizer
from moe_jax.hf import pretrained_config
from moe_jax.hf.origin import Origin
from moe_jax.train.models import trained_model
from moe_jax.train.run_folder import RunFolder
from tests.helpers import assert_close, random_tokens
from tests.parity.checkpoints import in_transformers, random_model, stored, their_logits
from tests.parity.harness import compare_merged_adapters
from tests.train.common import CHAT, MESSAGES, TEXT, TINY, chat_tokenizer, run

TOKENS = random_tokens(0, 2, 21)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "qwen2_moe"])
def test_merging_changes_each_adapted_matrix_and_no_other(family, tmp_path):
    compare_merged_adapters(random_model(family), tmp_path)
    before, after = stored(tmp_path / "base"), stored(tmp_path / "merged")
    for name in before:
        is_target = any(part in name for part in ("proj", "_linear")) and "bias" not in name
        assert torch.equal(before[name].float(), after[name]) != is_target, name


@pytest.mark.parametrize("config", ["default", "v4_tiny"])
def test_a_run_from_scratch_exports_with_its_tokenizer(config, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    v4 = *TINY[4:], "model.num_layers=2", "model.attention.indexer.num_heads=24", "data.held_out=0"
    options = TINY if config == "default" else v4
    run("train", config, *options, f"data.path={tmp_path / 'text.txt'}", "--out", tmp_path / "run")
    run("export", tmp_path / "run", "--out", tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    text = "line é 1\nof a tiny corpus, at some length"
    tokens = np.array([tokenizer.encode(text)])
    assert (bytes(tokens[0].tolist()), tokenizer.decode(tokens[0])) == (text.encode(), text)
    folder = RunFolder(tmp_path / "run")
    logits, _ = trained_model(folder, folder.config())(tokens)
    assert_close(logits, their_logits(in_transformers(tmp_path / "export"), tokens))


def test_an_upcycled_llama_is_a_mixtral_with_its_logits(tmp_path):
    dense = random_model("llama", tie_word_embeddings=True)
    dense.save_pretrained(tmp_path / "dense")
    model = mj.upcycle(
        mj.load_pretrained(tmp_path / "dense"), mj.RouterConfig(4, 2), rngs=nnx.Rngs(0)
    )
    mj.save_pretrained(model, tmp_path / "sparse")
    sparse = in_transformers(tmp_path / "sparse")
    assert sparse.config.model_type == "mixtral"
    assert_close(their_logits(sparse, TOKENS), their_logits(dense, TOKENS))
    assert "lm_head.weight" in stored(tmp_path / "sparse")
    assert sparse.lm_head.weight is sparse.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_a_model_that_was_stretched_and_made_top_1_is_the_same_model(family, tmp_path):
    random_model(family, max_position_embeddings=16, rope_scaling=None).save_pretrained(
        tmp_path / "in"
    )
    config = pretrained_config(tmp_path / "in")
    config = dataclasses.replace(
        config,
        attention=dataclasses.replace(config.attention, rope=mj.Rope(500.0, mj.Yarn(4.0, 16))),
        router=dataclasses.replace(config.router, top_k=1, z_loss=0.1),
    )
    mj.save_pretrained(
        model := mj.load_pretrained(tmp_path / "in", config=config), tmp_path / "out"
    )
    theirs = in_transformers(tmp_path / "out")
    assert theirs.config.max_position_embeddings == 64
    assert_close(model(TOKENS)[0], their_logits(theirs, TOKENS))


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_transformers_stops_at_a_taught_token(has_generation_config, tmp_path):
    random_model("llama", eos_token_id=60).save_pretrained(tmp_path / "in")
    model = mj.load_pretrained(tmp_path / "in")
    free = mj.generate(model, TOKENS[:1], max_new_tokens=8).tokens[0].tolist()
    files = model.origin.files if has_generation_config else {}
    model.origin = Origin(model.origin.settings, files).stopping_at([free[2]])
    mj.save_pretrained(model, tmp_path / "out")
    ids = torch.tensor(TOKENS[:1]).long()
    theirs = in_transformers(tmp_path / "out").generate(ids, max_new_tokens=8)
    assert theirs[0, 21:].tolist() == free[: free.index(free[2]) + 1]


def test_mxfp4_is_dequantised_as_by_transformers(tmp_path):
    random_model("gpt_oss").save_pretrained(tmp_path)
    tensors, expected = stored(tmp_path), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    mj.save_pretrained(mj.load_pretrained(tmp_path), tmp_path / "plain")
    found = in_transformers(tmp_path / "plain").state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def test_chat_ids_and_targets_are_the_tokenizers(tmp_path):
    folder = chat_tokenizer(tmp_path, CHAT)
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, return_dict=True, return_assistant_tokens_mask=True
    )
    ((ids, spoken),) = load_tokenizer(str(folder)).encode_conversation(Conversation("", MESSAGES))
    assert (ids.tolist(), spoken.tolist()) == (theirs["input_ids"], theirs["assistant_masks"])
