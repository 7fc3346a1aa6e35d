"""Tiny random models, built and saved by transformers."""

import copy

import torch
import transformers
from safetensors.torch import load_file

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # At these sizes, more threads only spin.

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
"""transformers' plain code, which takes any sizes."""
SHARED = {
    "vocab_size": 61,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": None,  # transformers gives that token's embedding no gradient.
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GROUPED = {"num_hidden_layers": 3, "num_key_value_heads": 2, "intermediate_size": 24}
DEEPSEEK_MOE = {
    "num_hidden_layers": 3,
    "intermediate_size": 40,
    "moe_intermediate_size": 12,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
LATENT = DEEPSEEK_MOE | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 10,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "max_position_embeddings": 128,
    "rope_scaling": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
}
FAMILIES = {
    "llama": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 6, "sliding_window": 7},
    "olmoe": GROUPED | {"num_experts": 6, "clip_qkv": 1.5, "eos_token_id": 2},
    "qwen2_moe": GROUPED
    | {
        "num_experts": 6,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 2,
    },
    "gpt_oss": GROUPED
    | {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "num_local_experts": 6,
        "intermediate_size": 64,
        "sliding_window": 7,
        "swiglu_limit": 1.5,
    },
    "glm4_moe": DEEPSEEK_MOE
    | {"num_key_value_heads": 2, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT,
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


def tiny_settings(settings):
    """With the sizes of `SHARED` wherever a text model's settings give none."""
    if "text_config" in settings:
        return settings | {"text_config": SHARED | settings["text_config"]}
    return SHARED | settings


def their_config(model_type, settings):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def randomize(name, tensor):
    if name.endswith("tid2eid"):
        tensor.copy_(torch.rand(len(tensor), 6).argsort()[:, :2])
    elif "norm" in name:
        tensor.normal_(1, 0.2)
    elif tensor.is_floating_point():
        tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3)


def build_model(model_type, settings, randomize=randomize):
    config = their_config(model_type, tiny_settings(settings))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, **EAGER)
    for name, tensor in model.state_dict().items():
        randomize(name, tensor)
    return model.eval()


def random_model(family, **changes):
    return build_model(family, FAMILIES[family] | changes)


def their_logits(theirs, tokens):
    with torch.no_grad():
        return theirs(torch.tensor(tokens).long()).logits.numpy()


def in_transformers(folder):
    model, report = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER
    )
    assert not any(report.values()), report
    return model


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
