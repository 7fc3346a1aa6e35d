"""Small DeepSeek-V4.1 models, and a checkpoint with awkward sizes under the published names."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from tokenizers import Tokenizer, decoders, models

import moe_jax as mj
from moe_jax.layers.engram import TokenMap
from tests.helpers import COMPRESSED, normal, randomized
from tests.hf.checkpoints import write

CLASSES = [
    ["<s>"],
    ["</s>"],
    ["<pad>"],
    ["the", "The", "\u0120the", "\u0120THE\u010a"],
    ["e", "\u00c3\u00a9", "\u00ef\u00bd\u0127"],  # With an accent, and in full width.
    ["\u0120", "\u010a", "\u0120\u0120\u0109"],
    ["\u00c3"],  # Each of these two is half of a character.
    ["\u00c4"],
    ["\u00cc\u0123"],  # An accent alone.
    *([f"w{i}"] for i in range(42)),
]
"""Byte-level tokens. The model has three more rows than these."""
SETTINGS = {
    "model_type": "deepseek_v41_text",
    "vocab_size": 61,
    "hidden_size": 20,
    "moe_intermediate_size": 14,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "head_dim": 10,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 13,
    "o_lora_rank": 7,
    "o_groups": 2,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-20,
    "rope_theta": 100,
    "compress_rope_theta": 1000,
    "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32},
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
    "sliding_window": 5,
    "compress_ratios": [2, 2, 0, 1, 1, 1],
    "kv_source_layer_ids": [0, 3],
    "index_source_layer_ids": [0, 3, 4, 5],
    "index_n_heads": 15,
    "index_head_dim": 6,
    "index_topk": 4,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "engram_layer_ids": [0, 2],
    "engram_max_ngram_size": 3,
    "engram_vocab_size": 20,
    "engram_num_embeddings": [23 + 29 + 31 + 37, 41 + 43 + 47 + 53],
    "engram_n_heads": 2,
    "engram_head_dim": 8,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": len(CLASSES),
}


def _layer_shapes(layer):
    weights = {
        "attn_norm": (20,),
        "ffn_norm": (20,),
        "attn.wq_a": (13, 20),
        "attn.q_norm": (13,),
        "attn.wq_b": (60, 13),
        "attn.wkv": (10, 20),
        "attn.kv_norm": (10,),
        "attn.wo_a": (14, 30),
        "attn.wo_b": (20, 14),
        "ffn.gate": (6, 20),
    }
    others = {"attn.attn_sink": (6,), "ffn.gate.bias": (6,)}
    for part in ("attn", "ffn"):
        others |= {f"hc_{part}_fn": (15, 60), f"hc_{part}_base": (15,), f"hc_{part}_scale": (3,)}
    for expert in (*(f"experts.{e}" for e in range(6)), "shared_experts"):
        weights |= {f"ffn.{expert}.w{i}": (20, 14) if i == 2 else (14, 20) for i in (1, 2, 3)}
    if layer in SETTINGS["kv_source_layer_ids"]:
        weights |= {"attn.compressor.wkv": (10, 20), "attn.compressor.norm": (10,)}
        weights |= {"attn.indexer.wk": (6, 10), "attn.indexer.k_norm": (6,)}
        weights |= {"attn.compressor.wgate": (10, 20)} if layer == 0 else {}
    if layer in SETTINGS["index_source_layer_ids"]:
        weights |= {"attn.indexer.wq_b": (90, 13), "attn.indexer.weights_proj": (15, 20)}
    if layer in SETTINGS["engram_layer_ids"]:
        rows = SETTINGS["engram_num_embeddings"][layer // 2]
        weights |= {"engram.embed": (rows, 8), "engram.wkv": (80, 32)}
        others |= {"engram.q_weight": (3, 20), "engram.k_weight": (3, 20)}
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def tensors():
    shapes = {"embed.weight": (61, 20), "head.weight": (61, 20), "norm.weight": (20,)}
    shapes |= {f"layers.{i}.{k}": shape for i in range(6) for k, shape in _layer_shapes(i).items()}

    def draw(seed, name, shape):
        values = normal(seed, *shape)
        if name.endswith(("norm.weight", "q_weight", "k_weight")):
            return 1 + 0.2 * values
        if name.endswith("gate.bias"):  # As published: large, and close together.
            return 57 + 0.2 * values
        return values * shape[1] ** -0.5 if shape[1:] and "embed" not in name else 0.5 * values

    return {name: draw(seed, name, shape) for seed, (name, shape) in enumerate(shapes.items())}


def write_v41(folder, values=None, settings=SETTINGS):
    write(folder, settings, values or tensors())
    tokens = [token for alike in CLASSES for token in alike]
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, np.arange(58).tolist(), strict=True)), []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


SMALL = mj.ModelConfig(
    vocab_size=61,
    d_model=16,
    num_layers=4,
    block="single_pass",
    attention=mj.CrossLayerAttentionConfig(
        **COMPRESSED.common_fields(),
        ratios=(2, 2, 1, 1),
        kv_layers=(0, 2),
        index_layers=(0, 2, 3),
        candidates=mj.CandidateConfig(layer=2, blocks=2, size=3),
    ),
    engram=mj.EngramConfig(layers=(1,), buckets=20, num_heads=2, head_dim=8),
    router=mj.RouterConfig.preset("deepseek_v4", num_experts=4, top_k=2),
    d_expert=12,
    shared_experts=1,
    swiglu_limit=1.5,
    hyper_connections=mj.HyperConfig(streams=2),
    norm_eps=1e-20,
)
"""Four layers, in which each way to come by entries occurs."""


def random_model(config, **options):
    model = randomized(lambda rngs: mj.Decoder(config, **options, rngs=rngs))
    for variable in nnx.to_flat_state(nnx.state(model, TokenMap)).leaves:
        variable[...] = jnp.arange(61) // 2
    return model
