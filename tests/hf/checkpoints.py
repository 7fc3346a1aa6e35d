"""Small checkpoints written by hand, under the published tensor names."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.helpers import normal

GRANITE_SETTINGS = {
    "model_type": "granitemoe",
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}
V4_SETTINGS = {
    "model_type": "deepseek_v4",
    "vocab_size": 20,
    "hidden_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 130,
    "o_groups": 2,
    "o_lora_rank": 4,
    "sliding_window": 4,
    "index_n_heads": 2,
    "index_head_dim": 8,
    "index_topk": 2,
    "compress_ratios": [0, 0],
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "num_hash_layers": 0,
    "hc_mult": 2,
}
WITH_DRAFT = GRANITE_SETTINGS | {"num_nextn_predict_layers": 1}
DRAFT = {"model.layers.2.eh_proj.weight": normal(0, 16, 32)}


def _random(shapes):
    return {name: 0.2 * normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


def granite_tensors():
    layer = {
        "input_layernorm": (16,),
        "post_attention_layernorm": (16,),
        "self_attn.q_proj": (16, 16),
        "self_attn.k_proj": (8, 16),
        "self_attn.v_proj": (8, 16),
        "self_attn.o_proj": (16, 16),
        "block_sparse_moe.router.layer": (4, 16),
        "block_sparse_moe.input_linear": (4, 24, 16),
        "block_sparse_moe.output_linear": (4, 16, 12),
    }
    shapes = {f"model.layers.{i}.{name}.weight": s for i in range(2) for name, s in layer.items()}
    return _random(shapes | {"model.embed_tokens.weight": (256, 16), "model.norm.weight": (16,)})


def v4_tensors():
    """One window layer and an MTP block."""

    def gates(prefix, rows, scales):
        return {
            f"{prefix}_fn": (rows, 320),
            f"{prefix}_base": (rows,),
            f"{prefix}_scale": (scales,),
        }

    weights = {
        "attn_norm": (160,),
        "ffn_norm": (160,),
        "attn.wq_a": (130, 160),
        "attn.q_norm": (130,),
        "attn.wq_b": (16, 130),
        "attn.wkv": (8, 160),
        "attn.kv_norm": (8,),
        "attn.wo_a": (8, 8),
        "attn.wo_b": (160, 8),
        "ffn.gate": (2, 160),
    }
    for expert in ("experts.0", "experts.1", "shared_experts"):
        weights |= {f"ffn.{expert}.w{i}": (160, 32) if i == 2 else (32, 160) for i in (1, 2, 3)}
    layer = {f"{name}.weight": shape for name, shape in weights.items()}
    layer |= {"attn.attn_sink": (2,), "ffn.gate.bias": (2,)}
    layer |= gates("hc_attn", 8, 3) | gates("hc_ffn", 8, 3)
    readout = {"norm.weight": (160,)} | gates("hc_head", 2, 1)
    mtp = layer | readout | {"enorm.weight": (160,), "hnorm.weight": (160,)}
    mtp |= {"e_proj.weight": (160, 160), "h_proj.weight": (160, 160)}
    return _random(
        {"embed.weight": (20, 160), "head.weight": (20, 160), **readout}
        | {f"layers.0.{name}": shape for name, shape in layer.items()}
        | {f"mtp.0.{name}": shape for name, shape in mtp.items()}
    )


def write(folder, settings, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    return folder


def write_sharded(folder, settings, shards):
    """`shards` has each file's tensors."""
    for file, tensors in shards.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (write(folder, settings, tensors) / "model.safetensors").rename(folder / file)
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
