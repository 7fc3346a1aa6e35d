"""Tiny random models, built and saved by transformers."""

import torch
import transformers

SHARED = {"vocab_size": 61, "hidden_size": 32, "num_attention_heads": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "granitemoe": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "num_local_experts": 6,
        "intermediate_size": 24,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_experts": 6,
        "moe_intermediate_size": 24,
        "intermediate_size": 40,
        "norm_topk_prob": True,
        "rope_theta": 500.0,
    },
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "qk_rope_head_dim": 4,
        "q_lora_rank": 12,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 5,
        # With few heads, all ReLUs are often off, and transformers breaks such ties by length.
        "index_n_heads": 24,
        "index_head_dim": 8,
        "index_topk": 3,
        "compress_ratios": [0, 4, 128],
        "compress_rate_hca": 8,
        "n_routed_experts": 6,
        "moe_intermediate_size": 24,
        "num_hash_layers": 1,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 128,
        "rope_scaling": YARN,
    },
}


def random_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SHARED | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 6).argsort()[:, :2])
        elif "norm" in name:
            tensor.normal_(1, 0.2)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3)
    return model.eval()
