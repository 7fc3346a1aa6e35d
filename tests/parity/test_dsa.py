"""The families with sparse latent attention."""

import pytest
import torch
import transformers

from moe_jax.hf import pretrained_config
from tests.parity.checkpoints import EAGER, LATENT, build_model, stored, their_config
from tests.parity.harness import TOKENS, Family, compare_logits_and_gradients, count

# With few index heads all ReLUs are often off, and transformers breaks such ties by length.
SPARSE = LATENT | {"index_n_heads": 24, "index_head_dim": 6, "index_topk": 7}


class SlowDecoding(Family):
    """GLM-5's case, and the layer's own tests, decode through the same code."""

    @pytest.mark.slow
    def test_cached_decoding(self, theirs, tmp_path):
        super().test_cached_decoding(theirs, tmp_path)


class TestDeepseekV32(SlowDecoding):
    model_type, shipped = "deepseek_v32", "deepseek_v32"
    tiny = SPARSE | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    published, parameters = {}, 671e9


class TestGlmMoeDsa(Family):
    model_type, shipped = "glm_moe_dsa", "glm5"
    tiny = SPARSE | {"index_topk": 5, "index_topk_pattern": "FSS", "attention_bias": True}
    published, parameters = {}, 744e9

    @pytest.mark.slow
    def test_selections_pass_from_one_turn_of_the_scan_to_the_next(self, tmp_path):
        period = {"index_topk_pattern": None, "index_topk_freq": 2, "index_skip_topk_offset": 1}
        settings = self.tiny | period | {"num_hidden_layers": 5}
        compare_logits_and_gradients(build_model(self.model_type, settings), tmp_path)


class TestHyV4(SlowDecoding):
    model_type = "hy_v4"
    tiny = {key: value for key, value in SPARSE.items() if key != "first_k_dense_replace"} | {
        "num_hidden_layers": 2,
        "indexer_types": ["full", "shared"],
        "hc_mult": 3,
        "hc_magnitude": 1.5,
        "hc_eps": 1e-3,
        "swiglu_limit": 1.5,
    }
    published = {  # Hy4-preview's depth, with GLM-5's widths.
        "num_hidden_layers": 78,
        "hidden_size": 6144,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "index_n_heads": 32,
    }
    parameters = 770e9


class TestGlm5Next(SlowDecoding):
    model_type, shipped = "glm5_next", "glm53_flash"
    tiny = {
        "text_config": {key: value for key, value in SPARSE.items() if "rope_" not in key}
        | {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "deepseek_sparse_attention"],
            "mlp_layer_types": ["dense", "sparse"],
            "index_topk": 6,
            "index_kpool": 3,
            "linear_attn_config": {"num_heads": 3, "head_dim": 6, "gate_lower_bound": -3.5},
            # With less, KDA's norm magnifies one rounding to 2e-5 of transformers' own gradients.
            "rms_norm_eps": 1e-2,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 3,
            "swiglu_limit": 1.5,
        },
        "vision_config": {
            "depth": 1,
            "num_heads": 2,
            "patch_size": 2,
            **dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 8),
            "projection_intermediate_size": 8,
        },
    }
    published = {"text_config": {"index_kpool": 4}}
    parameters = 313e9  # GLM-5.3-Flash's 320 billion include an MTP layer of 7.

    @pytest.mark.slow
    def test_the_published_size_is_transformers_to_the_parameter(self, published_folder):
        config = their_config(self.model_type, self.published).text_config
        with torch.device("meta"):
            body = transformers.AutoModel.from_config(config)
        expected = body.num_parameters() + config.vocab_size * config.hidden_size
        assert count(pretrained_config(published_folder)) == expected

    def logits_of_new(self, folder):
        """transformers has a class for this text model alone, but none with the head."""
        body = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, **EAGER)
        hidden = body(torch.tensor(TOKENS).long()).last_hidden_state
        return (hidden @ stored(folder)["lm_head.weight"].float().T).detach().numpy()
