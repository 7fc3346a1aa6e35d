"""Logits, gradients and generation against transformers."""

import dataclasses
import json

import chex
import jax
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax as mj
from moe_jax.hf.fit import differences
from tests.helpers import assert_close, loss_and_grads, random_tokens
from tests.parity.checkpoints import FAMILIES, YARN, random_model, their_logits
from tests.parity.harness import Family, compare_logits_and_gradients, compare_loss, load

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


class TestLlama(Family):
    model_type, tiny = "llama", FAMILIES["llama"]
    published, parameters = {}, 6.74e9  # transformers' defaults are LLaMA-7B.


class TestMixtral(Family):
    model_type, tiny = "mixtral", FAMILIES["mixtral"]
    published, parameters = {}, 46.7e9  # Its defaults are Mixtral-8x7B.


class TestOlmoe(Family):
    model_type, tiny = "olmoe", FAMILIES["olmoe"]
    published, parameters = {"intermediate_size": 1024}, 6.9e9  # OLMoE-1B-7B


class TestQwen2(Family):
    model_type, tiny = "qwen2_moe", FAMILIES["qwen2_moe"]
    published, parameters = {}, 14.3e9  # Its defaults are Qwen1.5-MoE-A2.7B.


class TestQwen3(Family):
    shipped = "qwen3_30b"
    model_type, tiny = "qwen3_moe", FAMILIES["qwen3_moe"]
    published, parameters = {"num_hidden_layers": 48, "head_dim": 128}, 30.5e9  # Qwen3-30B-A3B


class TestGptOss(Family):
    model_type, tiny = "gpt_oss", FAMILIES["gpt_oss"]
    published, parameters = {}, 116.8e9  # Its defaults are gpt-oss-120b.


class TestGlm4(Family):
    model_type, tiny = "glm4_moe", FAMILIES["glm4_moe"]
    published, parameters = {"head_dim": 128, "attention_bias": True}, 106e9  # GLM-4.5-Air


class TestDeepSeekV2(Family):
    model_type, tiny = "deepseek_v2", FAMILIES["deepseek_v2"]
    published = {
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
        "vocab_size": 102400,
    }
    parameters = 15.7e9  # DeepSeek-V2-Lite


class TestDeepSeekV3(Family):
    shipped = "deepseek_v3"
    model_type, tiny = "deepseek_v3", FAMILIES["deepseek_v3"]
    published, parameters = {}, 671e9  # Its defaults are DeepSeek-V3.


class TestDeepSeekV4(Family):
    shipped = "v4_flash"
    model_type = "deepseek_v4"
    tiny = FAMILIES["deepseek_v4"] | {"num_hidden_layers": 5, "compress_ratios": [0, *[4, 128] * 2]}
    published = {"compress_ratios": [0, 0, *[4, 128] * 20, 4]}  # DeepSeek-V4-Flash
    parameters = 284e9


class TestGranite(Family):
    model_type, tiny = "granitemoe", FAMILIES["granitemoe"]
    published = {
        "vocab_size": 49155,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "tie_word_embeddings": True,
    }
    parameters = 1.33e9  # granite-3.1-1b-a400m


VARIANTS = {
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
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variants_logits_and_gradients(variant, tmp_path):
    family, changes = VARIANTS[variant]
    compare_logits_and_gradients(random_model(family, **changes), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_the_trainers_loss_with_a_balance_loss(family, tmp_path):
    compare_loss(
        random_model(family, output_router_logits=True, router_aux_loss_coef=0.5), tmp_path
    )


@pytest.mark.slow
def test_v4_with_compressed_attention_in_its_hash_layers(tmp_path):
    layers = {"num_hidden_layers": 6, "num_hash_layers": 2, "compress_ratios": [128, 4] * 3}
    compare_loss(random_model("deepseek_v4", **layers), tmp_path)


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
    compare_logits_and_gradients(random_model("deepseek_v4"), tmp_path, [[length]] * 2)


def test_v4_logits_at_the_shortest_lengths_and_the_real_ratio(tmp_path):
    theirs = random_model("deepseek_v4", compress_rate_hca=128)
    theirs.save_pretrained(tmp_path)
    model = mj.load_pretrained(tmp_path)
    for length in (1, 4, 127, 261):
        tokens = random_tokens(length, 1, length)
        assert_close(model(tokens)[0], their_logits(theirs, tokens))


def assert_same_model(folder, model):
    """Another spelling of a checkpoint whose logits are checked above."""
    other = mj.load_pretrained(folder)
    assert not differences(other.config, model.config)
    chex.assert_trees_all_equal(nnx.state(other), nnx.state(model))


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "mixtral"])
def test_fused_tensors_and_the_older_rope_spelling(family, tmp_path):
    theirs = random_model(family, rope_theta=77.0)
    model = load(theirs, tmp_path / "usual")
    assert model.config.attention.rope.theta == 77
    theirs.save_pretrained(tmp_path, save_original_format=False)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_same_model(tmp_path, model)


def test_v4_in_deepseeks_layout(tmp_path):
    theirs = random_model("deepseek_v4", compress_rate_hca=128)
    theirs.save_pretrained(tmp_path)
    model = load(theirs, tmp_path / "usual")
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
    assert_same_model(tmp_path, model)
