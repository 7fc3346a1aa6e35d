"""Random models that transformers builds and we load, so that both have the same weights."""

import itertools
from functools import partial

import torch
import transformers

import moe_jax as mj


def grouped(draw):
    kv_heads = draw.size("kv_heads", 1, 3)
    return {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw.size("group", 2, 4),
        "head_dim": draw.size("head_dim", 64, 128, 32),
    }


def sliding(draw):
    window = draw.size("window", 64, 256, 32)
    return grouped(draw) | {"sliding_window": window, "use_sliding_window": True}


def latent(draw):
    heads = draw.size("heads", 3, 8)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": draw.size("query_rank", 128, 384, 64),
        "kv_lora_rank": draw.size("kv_rank", 256, 512, 128),
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    }


def indexer(draw):
    return {
        "index_n_heads": draw.size("index_heads", 8, 16, 4),
        "index_head_dim": draw.size("index_dim", 64, 128, 64),
        "index_topk": draw.size("keys", 64, 192, 32),
    }


def compressed(draw, layers):
    return indexer(draw) | {
        "compress_ratios": [4] * layers,
        "num_attention_heads": draw.size("heads", 4, 8, 2),
        "head_dim": draw.size("head_dim", 128, 256, 64),
        "qk_rope_head_dim": 64,
        "q_lora_rank": draw.size("query_rank", 128, 384, 64),
        "o_groups": 2,
        "o_lora_rank": draw.size("output_rank", 128, 256, 64),
        "sliding_window": draw.size("window", 64, 128, 32),
        "num_hash_layers": 0,
    }


def gated_deltanet(draw, layers):
    key_heads, width = draw.size("key_heads", 2, 4), draw.size("state", 64, 128, 32)
    return grouped(draw) | {
        "layer_types": hybrid(layers),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * draw.size("values_per_key", 1, 2),
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
        "shared_expert_intermediate_size": draw.shapes["d_expert"],
    }


def kda(draw, layers):
    return latent(draw) | {
        "q_lora_rank": None,
        "layer_types": hybrid(layers),
        "linear_num_heads": draw.size("kda_heads", 2, 3),
        "linear_head_dim": draw.size("state", 32, 64, 16),
    }


def mamba2(draw, layers):
    return {
        "layer_types": hybrid(layers),
        "num_attention_heads": draw.shapes["d_model"] // 64,
        "num_key_value_heads": 1,
        "mamba_n_heads": 2 * draw.shapes["d_model"] // draw.size("head_dim", 32, 64, 32),
        "mamba_d_state": draw.size("state", 64, 128, 32),
        "mamba_chunk_size": 64,  # On a CPU its default of 256 is slower.
        "shared_intermediate_size": draw.shapes["d_expert"],
    }


def hybrid(layers):
    """transformers' caches need one layer of full attention."""
    return ["linear_attention"] * max(layers - 1, 1) + ["full_attention"] * (layers > 1)


ATTENTIONS = {
    "gqa": ("qwen3_moe", lambda draw, _: grouped(draw)),
    "sliding": ("qwen3_moe", lambda draw, _: sliding(draw)),
    "mla": ("deepseek_v3", lambda draw, _: latent(draw)),
    "dsa": ("deepseek_v32", lambda draw, _: latent(draw) | indexer(draw)),
    "compressed": ("deepseek_v4", compressed),
    "gated_deltanet": ("qwen3_next", gated_deltanet),
    "kda": ("kimi_linear", kda),
    "mamba2": ("granitemoehybrid", mamba2),
}
"""Each kind's family, and its settings for so many layers."""
EXPERT_KEYS = "num_experts", "n_routed_experts", "num_local_experts"


def draw_config(draw, kind="gqa", *, layers=1, experts=(8, 24), d_expert=(192, 384), vocab=None):
    model_type, attention = ATTENTIONS[kind]
    count, width = draw.size("experts", *experts), draw.size("d_expert", *d_expert, 32)
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": draw.size("d_model", 384, 768, 64),
        "vocab_size": vocab or draw.size("vocab", 2000, 8000),
        next(key for key in EXPERT_KEYS if key in defaults): count,
        "num_experts_per_tok": draw.size("top_k", 2, min(count // 2, 8)),
        "moe_intermediate_size": width,
        "intermediate_size": width,
    }
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return transformers.AutoConfig.for_model(
        model_type, **settings, **special, **attention(draw, layers)
    )


def save_random(draw, config, name="checkpoint"):
    """Their model, and the folder that holds it."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=draw.dtype)
    model.save_pretrained(folder := draw.folder / name)
    return model.eval(), folder


def both_models(draw, config):
    theirs, folder = save_random(draw, config)
    return mj.load_pretrained(folder, dtype=draw.dtype, remat=False), theirs


def in_each_setting(model, make_call, *, attention=True, experts=("grouped_mm", "eager")):
    """`make_call()` under each of transformers' implementations that runs on a CPU."""
    attentions = ["sdpa"] * model._supports_sdpa + ["eager"]

    def enter(attention, experts):
        model.config._attn_implementation = attention
        model.config._experts_implementation = experts

    def run(setting, call):
        enter(*setting)
        return call()

    calls = {}
    for setting in itertools.product(attentions if attention else attentions[:1], experts):
        enter(*setting)
        calls[" ".join(setting[not attention : 1 + bool(experts[1:])])] = partial(
            run, setting, make_call()
        )
    return calls


def arguments_of(layer, model, length):
    """What the model passes to its first layer beside the input: masks and RoPE's angles."""

    def stop(_, args, kwargs):
        kwargs.pop("hidden_states", None)
        raise StopIteration(args[1:], kwargs)

    with layer.register_forward_pre_hook(stop, with_kwargs=True), torch.no_grad():
        try:
            model(torch.zeros(1, length, dtype=torch.long), use_cache=False)
        except StopIteration as stopped:
            return stopped.args
    raise AssertionError(f"the model never called {type(layer).__name__}")
