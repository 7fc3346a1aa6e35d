"""Families that put the layers of the others together in another way."""

from tests.parity.checkpoints import DEEPSEEK_MOE, FAMILIES, GROUPED, LATENT
from tests.parity.harness import Family

ALTERNATING = {"num_hidden_layers": 4, "mlp_layer_types": ["sparse", "dense"] * 2}


class TestMiniMaxM2(Family):
    shipped = "minimax_m2"
    model_type = "minimax_m2"
    tiny = GROUPED | {"num_local_experts": 5, "head_dim": 10, "rotary_dim": 6}
    published, parameters = {"rotary_dim": 64}, 229e9  # MiniMax-M2


class TestGlm4Lite(Family):
    shipped = "glm4_7_flash"
    model_type, tiny = "glm4_moe_lite", LATENT | ALTERNATING
    published, parameters = {}, 30e9  # transformers' defaults are GLM-4.7-Flash.


class TestHyV3(Family):
    shipped = "hy3"
    model_type = "hy_v3"
    tiny = (
        GROUPED
        | ALTERNATING
        | {"head_dim": 6, "num_experts": 5, "moe_intermediate_size": 7, "num_shared_experts": 2}
    )
    published, parameters = {}, 295e9  # Its defaults are Hy3-preview.


class TestDots1(Family):
    model_type = "dots1"
    tiny = DEEPSEEK_MOE | {
        "num_key_value_heads": 2,
        "sliding_window": 7,
        "max_window_layers": 1,
        "attention_bias": True,
    }
    published = {
        "hidden_size": 4096,
        "n_routed_experts": 128,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
    }
    parameters = 142e9  # dots.llm1


class TestGraniteShared(Family):
    model_type = "granitemoeshared"
    tiny = FAMILIES["granitemoe"] | {"shared_intermediate_size": 13}
    published, parameters = {"shared_intermediate_size": 1024}, None


class TestErnie(Family):
    shipped = "ernie4_5_21b"
    model_type = "ernie4_5_moe"
    tiny = GROUPED | {
        "num_hidden_layers": 4,
        "moe_num_experts": 5,
        "moe_intermediate_size": 7,
        "moe_layer_interval": 2,
    }
    published, parameters = {}, 21.8e9  # transformers' defaults are ERNIE-4.5-21B-A3B.


class TestExaone(Family):
    model_type = "exaone_moe"
    tiny = GROUPED | {
        "num_hidden_layers": 2,
        "num_experts": 6,
        "n_group": 3,
        "topk_group": 2,
        "moe_intermediate_size": 7,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
    }
    published = {
        "vocab_size": 153600,
        "hidden_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window": 128,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_experts": 128,
    }
    parameters = 236e9  # K-EXAONE-236B-A23B


class TestPhi(Family):
    model_type = "phimoe"
    tiny = GROUPED | {
        "num_local_experts": 5,
        "attention_bias": True,
        "lm_head_bias": True,
        "max_position_embeddings": 64,
        "rope_scaling": {
            "type": "longrope",
            "original_max_position_embeddings": 16,
            "short_factor": [1.0, 1.5, 2.0, 2.5],
            "long_factor": [2.0, 3.0, 5.0, 7.0],
            "short_mscale": 1.25,
            "long_mscale": 1.25,
        },
    }
    published, parameters = {"attention_bias": True, "lm_head_bias": True}, 41.9e9  # Phi-3.5-MoE
