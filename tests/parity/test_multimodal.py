"""The text model of a multimodal checkpoint."""

from tests.parity.checkpoints import FAMILIES
from tests.parity.harness import Family


class TestKimiK25(Family):
    shipped = "kimi_k2"
    model_type = "kimi_k25"
    tiny = {
        "text_config": FAMILIES["deepseek_v3"]
        | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1},
        "vision_config": {
            "hidden_size": 16,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "intermediate_size": 8,
            "pos_emb_height": 2,
            "pos_emb_width": 2,
        },
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    }
    published = {  # Kimi-K2.5, whose text model is Kimi-K2.
        "text_config": {
            "vocab_size": 163840,
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "n_routed_experts": 384,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "num_nextn_predict_layers": 0,
        },
        "tie_word_embeddings": False,
    }
    parameters = 1026e9
