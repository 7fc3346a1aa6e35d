"""Logits, gradients and generation against transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from tests.helpers import assert_close, loss_and_grads, random_tokens, with_gate_scales_joined
from tests.parity.checkpoints import FAMILIES, YARN, random_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    **{family: (family, {}) for family in FAMILIES},
    "llama 3": (
        "llama",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "attention_bias": True},
    ),
    "mixtral linear rope": ("mixtral", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "v2 lite": ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy"}),
    "v3 halves, biases": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
    "granite untied, biases": (
        "granitemoe",
        {"tie_word_embeddings": False, "attention_bias": True},
    ),
    "qwen3 dense layers, yarn, window": (
        "qwen3_moe",
        {
            "num_hidden_layers": 6,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
            "rope_scaling": dict(YARN),
            "max_position_embeddings": 128,
            "use_sliding_window": True,
            "sliding_window": 7,
        },
    ),
    "qwen3 balance loss": (
        "qwen3_moe",
        {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    ),
    "v4 scanned": (
        "deepseek_v4",
        {"num_hidden_layers": 6, "num_hash_layers": 2, "compress_ratios": [128, 4] * 3},
    ),
}


def their_logits(theirs, tokens):
    with torch.no_grad():
        return theirs(torch.tensor(tokens).long()).logits.numpy()


def compare_gradients(theirs, tokens, folder):
    theirs.save_pretrained(folder / "weights")
    model = mj.load_pretrained(folder / "weights")
    assert_close(model(tokens)[0], their_logits(theirs, tokens))
    (loss, _), grads = jax.jit(loss_and_grads)(model, tokens)

    ids = torch.tensor(tokens).long()
    their_loss = theirs(ids, labels=ids).loss
    their_loss.backward()
    # Saved as a checkpoint, their gradients load into the layout of ours.
    for parameter in theirs.parameters():
        parameter.data = parameter.data * 0 if parameter.grad is None else parameter.grad
    theirs.save_pretrained(folder / "gradients")
    expected = nnx.state(mj.load_pretrained(folder / "gradients"), nnx.Param)
    assert_close(loss, their_loss.item())
    assert_close(with_gate_scales_joined(grads), with_gate_scales_joined(expected))


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients(case, tmp_path):
    family, changes = CASES[case]
    compare_gradients(random_model(family, **changes), random_tokens(0, 2, 37), tmp_path)


def test_a_top_1_router_differs_only_by_its_straight_through_gradient(tmp_path):
    theirs, tokens = random_model("mixtral", num_experts_per_tok=1), random_tokens(0, 2, 37)
    theirs.save_pretrained(tmp_path)
    model = mj.load_pretrained(tmp_path)
    assert_close(model(tokens)[0], their_logits(theirs, tokens))
    router = dataclasses.replace(model.config.router, straight_through=False)
    model = mj.load_pretrained(tmp_path, config=dataclasses.replace(model.config, router=router))
    theirs(ids := torch.tensor(tokens).long(), labels=ids).loss.backward()
    _, grads = jax.jit(loss_and_grads)(model, tokens)
    assert_close(grads["embedding"][...], theirs.model.embed_tokens.weight.grad.numpy())


@pytest.mark.parametrize("length", [3, 7, 150])
def test_v4_gradients_below_one_group_and_when_gathering(length, tmp_path):
    compare_gradients(random_model("deepseek_v4"), random_tokens(0, 2, length), tmp_path)


def test_v4_logits_at_the_shortest_lengths_and_the_real_ratio(tmp_path):
    theirs = random_model("deepseek_v4", compress_rate_hca=128)
    theirs.save_pretrained(tmp_path)
    model = mj.load_pretrained(tmp_path)
    for length in (1, 4, 127, 261):
        tokens = random_tokens(length, 1, length)
        assert_close(model(tokens)[0], their_logits(theirs, tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_and_cached_decoding(family, tmp_path):
    theirs = random_model(family)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    model, tokens = mj.load_pretrained(tmp_path), random_tokens(0, 1, 30)
    packed, _ = model(tokens, np.repeat([[1, 2]], [13, 17], axis=1))
    alone = [their_logits(theirs, part) for part in np.split(tokens, [13], axis=1)]
    assert_close(packed, np.concatenate(alone, axis=1))

    ids, ours = torch.tensor(tokens).long(), mj.generate(model, tokens, max_new_tokens=12)
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = theirs.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=12, **options)
    assert ours.tokens.tolist() == expected.sequences[:, 30:].tolist()
    assert_close(ours.logprobs, torch.stack(expected.logits, 1).log_softmax(-1).amax(-1).numpy())


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "mixtral"])
def test_fused_tensors_and_the_older_rope_spelling(family, tmp_path):
    theirs = random_model(family, rope_theta=77.0)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    tokens = random_tokens(0, 2, 37)
    assert_close(mj.load_pretrained(tmp_path)(tokens)[0], their_logits(theirs, tokens))


def test_v4_in_deepseeks_layout(tmp_path):
    theirs = random_model("deepseek_v4", compress_rate_hca=128)
    theirs.save_pretrained(tmp_path)
    renames = {
        "model.": "",
        "embed_tokens": "embed",
        "hc_head.hc_": "hc_head_",
        "attn.norm": "attn.kv_norm",
    }
    tensors = load_file(tmp_path / "model.safetensors")
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")

    settings = json.loads((tmp_path / "config.json").read_text())
    for key in (
        "layer_types",
        "compress_rates",
        "mlp_layer_types",
        "rope_parameters",
        "partial_rotary_factor",
    ):
        del settings[key]
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
    settings |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": yarn}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    tokens = random_tokens(0, 1, 140)
    assert_close(mj.load_pretrained(tmp_path)(tokens)[0], their_logits(theirs, tokens))
