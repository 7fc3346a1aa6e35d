"""Families with a block of their own, or with two kinds of grouped-query attention."""

import dataclasses

import jax
import pytest

import moe_jax as mj
from moe_jax.hf.fit import differences
from moe_jax.hf.settings import read_config
from tests.helpers import assert_close, loss_and_grads, tiny_model
from tests.models.test_hybrids import HYBRID
from tests.parity.checkpoints import LATENT, SHARED, YARN, build_model, randomize
from tests.parity.harness import Family, compare_logits_and_gradients
from tests.sharding.common import SEGMENTS, TOKENS

TYPES = ["sliding_attention", "full_attention"]
GEMMA = {
    "num_hidden_layers": 2,
    "layer_types": TYPES,
    "sliding_window": 7,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "num_global_key_value_heads": 1,
    "global_head_dim": 20,
    "attention_k_eq_v": True,
    "intermediate_size": 20,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 2.0,
}
MIMO = {
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "v_head_dim": 6,
    "sliding_window": 7,
    "intermediate_size": 20,
    "n_routed_experts": 6,
    "moe_intermediate_size": 12,
}
LONGCAT = {key: value for key, value in LATENT.items() if "rank" in key or "dim" in key} | {
    "num_layers": 2,
    "head_dim": 4,
    "ffn_hidden_size": 20,
    "expert_ffn_hidden_size": 12,
    "n_routed_experts": 5,
    "zero_expert_num": 3,
    "max_position_embeddings": 128,
    "rope_scaling": LATENT["rope_scaling"],
}


def randomize_gemma(name, tensor):
    """Scales stay near 1. The logits of attention have no 1/sqrt(d), so its norms supply one."""
    if name.endswith(("scale", "layer_scalar")):
        tensor.normal_(1, 0.2)
    elif "q_norm" in name:
        tensor.normal_(0.3, 0.06)
    else:
        randomize(name, tensor)


class TestGemma4(Family):
    model_type, tiny, randomize = "gemma4_text", GEMMA, staticmethod(randomize_gemma)
    published = {
        "hidden_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    }
    parameters, shipped = 25.2e9, "gemma4_26b"


@pytest.mark.slow
class TestMultimodalGemma4(TestGemma4):
    model_type, published = "gemma4", {"text_config": TestGemma4.published}
    tiny = {
        # It needs a padding token, whose row gets no gradient: one that no test uses.
        "text_config": GEMMA
        | {"use_bidirectional_attention": "vision", "vocab_size": 62, "pad_token_id": 61},
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "intermediate_size": 8,
            "position_embedding_size": 4,
        },
    }


class TestMiMoV2Flash(Family):
    model_type, tiny = "mimo_v2_flash", MIMO
    published, parameters = {}, 309e9


class TestLongCatFlash(Family):
    model_type, tiny = "longcat_flash", LONGCAT
    published, parameters = {}, 560e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4_text", GEMMA | {"enable_moe_block": False, "attention_k_eq_v": False}),
        (
            "gemma4_text",
            GEMMA | {"num_hidden_layers": 4, "layer_types": TYPES * 2, "attention_bias": True},
        ),
        (
            "mimo_v2_flash",
            MIMO
            | {"n_group": 3, "topk_group": 2, "attention_bias": True, "sliding_window_size": 4}
            | {
                "rope_parameters": {
                    TYPES[0]: {"rope_type": "default", "rope_theta": 50.0},
                    TYPES[1]: YARN | {"rope_theta": 500.0},
                }
            },
        ),
        ("longcat_flash", LONGCAT | {"zero_expert_num": 0, "attention_bias": True}),
    ],
)
def test_other_settings(model_type, settings, tmp_path):
    compare_logits_and_gradients(build_model(model_type, settings, randomize_gemma), tmp_path)


TINY = {
    "gemma4_text": GEMMA | {"num_experts": 6},
    "mimo_v2_flash": MIMO,
    "longcat_flash": LONGCAT | {"moe_topk": 2, "n_routed_experts": 4},
}
"""With a number of experts that a mesh divides."""


def read(model_type, settings):
    return read_config("", {"model_type": model_type} | SHARED | settings, ())


def tiny_config(name):
    if name == "hybrid":
        return dataclasses.replace(HYBRID, d_dense=8)
    return read(name, TINY[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_text", "mimo_v2_flash", "longcat_flash", "hybrid"])
def test_a_mesh_gives_one_devices_loss_counts_and_gradients(name):
    model = tiny_model(tiny_config(name))
    expected = jax.jit(loss_and_grads)(model, TOKENS, SEGMENTS)
    with jax.set_mesh(mj.make_mesh(expert=2, context=2, tensor=2)):
        assert_close(jax.jit(loss_and_grads)(model, TOKENS, SEGMENTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_text", "longcat_flash"])
def test_a_block_takes_the_experts_that_it_is_given(name):
    model = tiny_model(tiny_config(name))
    logits, stats = model(TOKENS, record=True)
    assert_close(model(TOKENS, replay=stats.selections)[0], logits)
    others = (stats.selections.experts + 1) % model.config.router.total_experts
    changed, replayed = model(TOKENS, replay=others, record=True)
    assert (replayed.selections.experts == others).all()
    assert abs(changed - logits).max() > 0.01


def test_the_publishers_spellings_give_the_model_that_transformers_saves():
    saved = build_model("gemma4_text", GEMMA).config.to_dict()
    assert "global_head_dim" not in saved
    assert not differences(read("gemma4_text", GEMMA), read("gemma4_text", saved))
    xiaomis = {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "rope_theta": 5_000_000}
    xiaomis |= {"swa_num_key_value_heads": 2, "n_shared_experts": None, "layernorm_epsilon": 1e-5}
    assert read("mimo_v2_flash", MIMO | xiaomis) == read("mimo_v2_flash", MIMO)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("gemma4_text", "hidden_size_per_layer_input", 8),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("mimo_v2_flash", "hybrid_layer_pattern", [1, 0]),
        ("mimo_v2_flash", "add_full_attention_sink_bias", True),
        ("longcat_flash", "mla_scale_kv_lora", False),
        ("longcat_flash", "zero_expert_type", "zero"),
    ],
)
def test_what_would_change_the_logits_is_refused_by_name(model_type, key, value):
    with pytest.raises(mj.InputError, match=key):
        read(model_type, TINY[model_type] | {key: value})
