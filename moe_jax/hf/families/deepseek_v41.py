"""The text model of DeepSeek-V4.1. Most of its settings and tensors are spelled as V4's."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from moe_jax.errors import InputError, require
from moe_jax.hf.families import common
from moe_jax.hf.families.deepseek_v4 import DEEPSEEK_V4
from moe_jax.hf.sources import Source, as_is
from moe_jax.layers.attention.compressed import CompressedAttentionConfig
from moe_jax.layers.attention.cross_layer import CandidateConfig, CrossLayerAttentionConfig
from moe_jax.layers.engram import EngramConfig
from moe_jax.models.config import ModelConfig

_ENGRAM_KEYS = {
    "layers": "engram_layer_ids",
    "buckets": "engram_vocab_size",
    "max_ngram": "engram_max_ngram_size",
    "num_heads": "engram_n_heads",
    "head_dim": "engram_head_dim",
    "pad_token": "engram_pad_token_id",
    "token_classes": "engram_compressed_vocab_size",
}
_CANDIDATE_KEYS = {
    "layer": "candidate_source_layer_id",
    "blocks": "candidate_topk_blocks",
    "size": "candidate_block_size",
}


def _read(settings: common.Settings) -> ModelConfig:
    common.require_settings(settings, num_hash_layers=0)
    layers, candidates, engram = settings["num_hidden_layers"], None, None
    v4 = DEEPSEEK_V4.read({**settings, "compress_ratios": [0] * layers, "num_hash_layers": 0})
    if settings.get(_CANDIDATE_KEYS["layer"]) not in (None, -1):
        candidates = CandidateConfig(**{ours: settings[x] for ours, x in _CANDIDATE_KEYS.items()})
    if settings.get(_ENGRAM_KEYS["layers"]):
        engram = EngramConfig(**{ours: settings[x] for ours, x in _ENGRAM_KEYS.items()})
    attention = CrossLayerAttentionConfig(
        **v4.attention.common_fields(),  # type: ignore[union-attr]
        ratios=settings["compress_ratios"][:layers],  # Those of the draft layers follow.
        kv_layers=settings["kv_source_layer_ids"],
        index_layers=settings["index_source_layer_ids"],
        candidates=candidates,
    )
    return dataclasses.replace(
        v4, block="single_pass", attention=attention, attention_prefix=(), engram=engram
    )


def _write(config: Any) -> dict[str, Any]:
    attention, engram = config.attention, config.engram
    like_v4 = CompressedAttentionConfig(kind="window", **attention.common_fields())
    v4 = dataclasses.replace(config, block="pre_norm", attention=like_v4, engram=None)
    only_v4 = "compress_rate_", "num_hash_layers", "num_nextn_predict_layers"
    settings = {key: x for key, x in DEEPSEEK_V4.write(v4).items() if not key.startswith(only_v4)}
    settings |= {
        "compress_ratios": list(attention.ratios),
        "kv_source_layer_ids": list(attention.kv_layers),
        "index_source_layer_ids": list(attention.index_layers),
        _CANDIDATE_KEYS["layer"]: -1,
        _ENGRAM_KEYS["layers"]: [],
    }
    if attention.candidates:
        settings |= {x: getattr(attention.candidates, ours) for ours, x in _CANDIDATE_KEYS.items()}
    if engram:
        settings |= {x: getattr(engram, ours) for ours, x in _ENGRAM_KEYS.items()}
        settings[_ENGRAM_KEYS["token_classes"]] = engram.token_classes or config.vocab_size
        settings["engram_num_embeddings"] = [sum(engram.primes(x)) for x in engram.layers]
    return settings


def _token_map(config: Any, files: Mapping[str, bytes]) -> np.ndarray:
    require("tokenizer.json" in files, "Engram hashes tokens by their text: add tokenizer.json")
    classes, size = _token_classes(files["tokenizer.json"]), config.vocab_size
    wanted = config.engram.token_classes or size
    require(
        classes.max() + 1 == wanted and config.engram.pad_token < len(classes),
        f"tokenizer.json is not this model's: its tokens fall into {classes.max() + 1} classes, "
        f"and engram_compressed_vocab_size is {wanted}",
    )
    return np.append(classes, np.full(size, classes[config.engram.pad_token]))[:size]


@functools.lru_cache(maxsize=1)
def _token_classes(file: bytes) -> np.ndarray:
    """Tokens that differ only in case, accents and spaces share a class. The first numbers it."""
    from tokenizers import Regex, Tokenizer
    from tokenizers import normalizers as steps

    try:
        tokenizer = Tokenizer.from_buffer(file)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"tokenizer.json cannot be read: {error}") from error
    spaces = steps.Replace(Regex(r"[ \t\r\n]+"), " ")
    fold = steps.Sequence(
        [steps.NFKC(), steps.NFD(), steps.StripAccents(), steps.Lowercase(), spaces]
    )

    def spelling(token: int) -> str | None:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # Only some of a character's bytes.
            return tokenizer.id_to_token(token)
        folded = fold.normalize_str(text)
        return folded if folded == " " else steps.Strip().normalize_str(folded) or text

    numbers: dict[str | None, int] = {}
    tokens = range(tokenizer.get_vocab_size())
    return np.array([numbers.setdefault(spelling(token), len(numbers)) for token in tokens])


DEEPSEEK_V41 = dataclasses.replace(
    DEEPSEEK_V4,
    architecture="DeepseekV41ForCausalLM",
    read=_read,
    write=_write,
    attention=CrossLayerAttentionConfig,
    block_tensors={
        **DEEPSEEK_V4.block_tensors,  # type: ignore[dict-item]
        "attention.compressor.index_key.kernel": Source("attn.indexer.wk.weight"),
        "attention.compressor.index_norm.gain": as_is("attn.indexer.k_norm.weight"),
        "engram.table": as_is("engram.embed.weight"),
        "engram.keys_and_value.kernel": Source("engram.wkv.weight"),
        "engram.query_gain": as_is("engram.q_weight"),
        "engram.key_gain": as_is("engram.k_weight"),
        "engram.token_map": Source("engram.token_map", "same", derive=_token_map),
    },
    mtp_prefix=None,
)
