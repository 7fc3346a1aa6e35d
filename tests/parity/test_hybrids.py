"""The families with recurrent layers."""

import json

import pytest

from moe_jax.errors import InputError
from moe_jax.hf import pretrained_config
from tests.layers import test_recurrent
from tests.parity import checkpoints
from tests.parity.checkpoints import LATENT, build_model
from tests.parity.harness import Family, compare_logits_and_gradients, compare_loss

PAIR = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
QWEN = PAIR | {
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "intermediate_size": 20,
}
QWEN_MOE = QWEN | {
    "num_experts": 6,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
VISION = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
GRANITE = checkpoints.FAMILIES["granitemoe"] | PAIR
GRANITE |= {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 5, "mamba_chunk_size": 16}
GRANITE |= {"shared_intermediate_size": 20}
NEMOTRON = {
    "hybrid_override_pattern": "ME*-",
    "num_key_value_heads": 2,
    "head_dim": 6,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "n_groups": 3,
    "ssm_state_size": 5,
    "chunk_size": 16,
    "intermediate_size": 20,
    "n_routed_experts": 6,
    "moe_intermediate_size": 12,
    "moe_shared_expert_intermediate_size": 14,
    "moe_latent_size": 10,
    "routed_scaling_factor": 2.5,
}
KIMI = {key: LATENT[key] for key in LATENT if key.endswith(("_dim", "_size", "_rank", "_heads"))}
KIMI |= {"num_hidden_layers": 2, "num_experts": 6, "q_lora_rank": None}
KIMI["linear_attn_config"] = {"kda_layers": [1], "full_attn_layers": [2]}
KIMI["linear_attn_config"] |= {"num_heads": 3, "head_dim": 7, "short_conv_kernel_size": 4}

QWEN3_5_08B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GRANITE_H_350M = {
    "vocab_size": 100352,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
}


def randomize(name, tensor):
    """Some heads remember the whole sequence, and some nothing."""
    if name.endswith("A_log"):
        tensor.normal_(-1.5, 1.5)
    else:
        checkpoints.randomize(name, tensor)


class Hybrid(Family):
    randomize = staticmethod(randomize)


class Qwen(Family):
    @staticmethod
    def randomize(name, tensor):
        randomize(name, tensor)
        if "norm" in name and "linear_attn" not in name:  # These scale by 1 + weight.
            tensor -= 1


class TestQwen35Moe(Qwen):
    model_type, exported_as = "qwen3_5_moe", "qwen3_next"
    tiny = {"text_config": QWEN_MOE, "vision_config": VISION}
    published, parameters = {}, 34_660_610_688  # Qwen3.5-35B-A3B's text model.
    shipped = "qwen3_5_35b"


@pytest.mark.slow  # Its parts are all in the two beside it.
class TestQwen35(Qwen):
    model_type = "qwen3_5"
    tiny = {"text_config": QWEN | {"attention_bias": True}, "vision_config": VISION}
    tiny["tie_word_embeddings"] = tiny["text_config"]["tie_word_embeddings"] = True
    published, parameters = {"text_config": QWEN3_5_08B, "tie_word_embeddings": True}, 752_393_024


class TestQwen3Next(Qwen):
    model_type = "qwen3_next"
    tiny = QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3}
    published, parameters = {}, 79.67e9  # Qwen3-Next-80B-A3B.
    shipped = "qwen3_next_80b"

    @pytest.mark.slow  # Qwen3.5 decodes with the same layers.
    def test_cached_decoding(self, theirs, tmp_path):
        super().test_cached_decoding(theirs, tmp_path)


class TestGraniteMoeHybrid(Hybrid):
    model_type, tiny = "granitemoehybrid", GRANITE
    published = GRANITE_H_350M | {  # Granite-4.0-H-Tiny.
        "hidden_size": 1536,
        "num_hidden_layers": 40,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    }
    parameters = 6.94e9


@pytest.mark.slow
class TestDenseGraniteHybrid(Hybrid):
    model_type = "granitemoehybrid"
    tiny = GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"}
    tiny |= {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 1}
    published, parameters = GRANITE_H_350M, 340_332_224


class TestNemotronH(Hybrid):
    model_type, tiny = "nemotron_h", NEMOTRON
    published = {  # Nemotron-3-Nano-30B-A3B.
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    }
    parameters, shipped = 31.6e9, "nemotron3_nano"


class TestKimiLinear(Hybrid):
    model_type, tiny = "kimi_linear", KIMI
    full = [4, 8, 12, 16, 20, 24, 27]  # Kimi-Linear-48B-A3B.
    kda = {"kda_layers": sorted({*range(1, 28)} - {*full}), "full_attn_layers": full}
    published, parameters = {"linear_attn_config": kda}, 49.1e9
    shipped = "kimi_linear_48b"


def random_model(model_type, settings):
    return build_model(model_type, settings, Qwen.randomize if "qwen" in model_type else randomize)


OTHER_SETTINGS = {
    "clipped steps": ("granitemoehybrid", GRANITE | {"time_step_limit": (0.4, 0.9)}),
    "no Mamba": ("granitemoehybrid", GRANITE | {"layer_types": ["attention"] * 2}),
    "dense Nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M-*-"}),
    "scanned Nemotron": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "*MEME", "moe_latent_size": None, "use_bias": True},
    ),
    "scanned Qwen": (
        "qwen3_next",
        QWEN_MOE
        | {"num_hidden_layers": 4, "layer_types": None, "full_attention_interval": 2}
        # A random head's output may nearly cancel, and its norm then magnifies the rounding.
        # With the usual epsilon, transformers is up to 1.5e-4 from its own float64 gradients.
        | {"rms_norm_eps": 1e-3},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_other_settings(name, tmp_path):
    compare_logits_and_gradients(random_model(*OTHER_SETTINGS[name]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_5_text", QWEN3_5_08B), ("granitemoehybrid", GRANITE_H_350M)],
)
def test_two_layers_at_published_widths(model_type, settings, tmp_path):
    theirs = random_model(model_type, settings | PAIR | {"vocab_size": 256})
    compare_logits_and_gradients(theirs, tmp_path, [[150], [70, 75]])
    compare_loss(theirs, tmp_path)
    Family().test_cached_decoding(theirs, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("gated_deltanet", {"data": 2, "fsdp": 2, "tensor": 2}, False, 37),
        ("kda", {"context": 2, "tensor": 4}, True, 150),
        ("kda", {"context": 4, "fsdp": 2}, False, 7),  # A piece is shorter than the convolution.
        ("mamba2", {"context": 8}, True, 13),
    ],
)
def test_more_meshes(case):
    test_recurrent.test_a_mesh_gives_the_outputs_and_gradients_of_one_device(*case)


@pytest.mark.slow
@pytest.mark.parametrize("case", [("kda", {"context": 2}), ("mamba2", {"context": 4})])
def test_batch_invariance_under_context_parallelism(case):
    test_recurrent.test_batch_invariant_decoding_gives_the_bits_of_training(*case)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("kimi_linear", KIMI | {"attn_res_block_size": 2}, "attn_res_block_size"),
        ("kimi_linear", KIMI | {"num_hidden_layers": 3}, "layer_types"),
        ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ("granitemoehybrid", GRANITE | {"mamba_d_head": 3}, "mamba_d_head"),
        ("qwen3_5_moe_text", QWEN_MOE | {"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_what_would_change_the_result_is_refused(model_type, settings, cause, tmp_path):
    settings = checkpoints.tiny_settings(settings) | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        pretrained_config(tmp_path)
