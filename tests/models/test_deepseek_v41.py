"""DeepSeek-V4.1. tests/parity has its comparison with MaxText, and what compiles longer."""

import dataclasses
import functools
import json
import operator

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax as mj
from moe_jax.errors import InputError
from moe_jax.kernels.indexer import IndexInputs
from moe_jax.kernels.indexer.candidates import select_blocks, select_in_blocks
from moe_jax.layers.engram import hash_multipliers, hash_ngrams
from moe_jax.train.config.load import load_architecture
from moe_jax.train.flops import active_parameters
from moe_jax.train.models import abstract_model, count_parameters
from tests.helpers import assert_close, random_tokens
from tests.hf.v41 import CLASSES, SETTINGS, SMALL, random_model, tensors, write_v41


def test_hashes_are_those_of_64_bit_integers():
    config, classes = mj.EngramConfig(layers=(1, 14)), 2**24
    recent = np.random.default_rng(0).integers(0, classes, (50, 4))
    recent[0] = classes - 1
    multipliers, primes = hash_multipliers(14, 4, classes), config.primes(14)
    expected = [
        [
            functools.reduce(operator.xor, products[: 2 + i // 8]) % prime + sum(primes[:i])
            for i, prime in enumerate(primes)
        ]
        for products in (recent * multipliers).tolist()
    ]
    assert jax.jit(lambda x: hash_ngrams(x, multipliers, primes))(recent).tolist() == expected
    assert [sum(config.primes(x)) for x in (1, 14)] == [384_006_168, 384_016_682]  # As published.


def test_two_levels_select_as_a_loop_does():
    """Whole numbers make many ties. The second document needs several passes over its blocks."""
    random, count, size, top_k = np.random.default_rng(0), 4, 3, 7
    shapes = (1, 600, 2, 3), (1, 600, 2), (1, 600, 3)
    index = IndexInputs(*(random.integers(-3, 4, shape).astype(np.float32) for shape in shapes))
    token = np.arange(600, dtype=np.int32)
    first, stop = 50 * (token >= 50).astype(np.int32), (token + 1) * (token % 97 > 0)
    span = mj.Span(first[None], stop[None])
    blocks = select_blocks(index, span, count=count, size=size)
    later = index._replace(weights=index.weights[..., ::-1])
    chosen = np.asarray(select_in_blocks(later, span, blocks, top_k=top_k, size=size))

    for t in token:
        dots = np.maximum(index.queries[0, t] @ index.keys[0].T, 0)
        early, late = index.weights[0, t] @ dots, later.weights[0, t] @ dots
        parts = [range(i, min(i + size, stop[t])) for i in range(first[t], stop[t], size)]
        kept = sorted(parts[:-1], key=lambda part: -early[part].max())[: count - 1] + parts[-1:]
        best = sorted((i for part in kept for i in part), key=lambda i: (-late[i], i))[:top_k]
        assert chosen[0, t].tolist() == best + [-1] * (top_k - len(best))


def test_packed_and_decoded_equal_alone():
    model, tokens = random_model(SMALL), random_tokens(0, 2, 41)
    tokens[1, 12:39] = tokens[0, :27]
    segments = np.array([[1] * 41, [0] + [1] * 11 + [2] * 27 + [0] * 2])
    logits = model(tokens, segments)[0]
    assert_close(logits[1, 12:39], logits[0, :27])

    cache, decoded, done = model.init_cache(1, 41), [], 0
    for real in np.array([[0, 1, 1, 0, 1], [1, 0, 0, 0, 0], [1] * 5] * 4, bool):
        chunk = np.zeros(5, np.int32)
        chunk[real], done = tokens[0, done : done + real.sum()], done + real.sum()
        new, cache = model.decode(chunk[None], cache, real[None])
        decoded.append(np.asarray(new)[0, real])
    assert_close(np.concatenate(decoded), logits[0, :done])


def test_a_checkpoint_comes_back_bit_for_bit(tmp_path):
    stored = tensors() | {"layers.4.ffn.gate.bias_vl": np.ones(6, np.float32)}
    whole = {"model_type": "deepseek_v41", "text_config": SETTINGS}
    model = mj.load_pretrained(write_v41(tmp_path / "in", stored, whole))
    expected = [number for number, alike in enumerate(CLASSES) for _ in alike] + [2] * 3
    assert model.layers.prefix[2].engram.token_map[...].tolist() == expected

    mj.save_pretrained(model, tmp_path / "out")
    saved = load_file(tmp_path / "out/model.safetensors")
    np.testing.assert_equal(saved, stored)
    written = json.loads((tmp_path / "out/config.json").read_text())["text_config"]
    assert written.items() >= SETTINGS.items()

    (tmp_path / "out/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"add tokenizer\.json"):
        mj.load_pretrained(tmp_path / "out")


def test_a_new_model_exports_its_own_token_map_and_reads_an_fp8_table(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.hf.arrays.TABLE_ROWS", 50)
    config = dataclasses.replace(SMALL, engram=dataclasses.replace(SMALL.engram, head_dim=64))
    model = random_model(config)
    mj.save_pretrained(model, tmp_path / "new")
    stored = load_file(tmp_path / "new/model.safetensors")
    settings = json.loads((tmp_path / "new/config.json").read_text())

    codes = stored["layers.1.engram.embed.weight"].astype(ml_dtypes.float8_e4m3fn)
    powers = np.random.default_rng(0).integers(-3, 3, (len(codes), 2))
    stored["layers.1.engram.embed.weight"] = codes
    stored["layers.1.engram.embed.scale"] = (127 + powers).astype(np.uint8)
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    loaded = mj.load_pretrained(write_v41(tmp_path / "fp8", stored, settings))
    model.layers.prefix[1].engram.table[...] = codes.astype(np.float32) * 2.0 ** powers.repeat(
        32, 1
    )
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(nnx.state(x))) for x in (loaded, model))
    )
    assert loaded.config == dataclasses.replace(config, mtp_loss=0.0)


def test_the_shipped_config_has_the_published_size():
    """552B in the backbone, 196B in the tables, and 16B active."""
    model = abstract_model(load_architecture("v41_flash", [], platform="cpu"))
    engram = count_parameters(model, nnx.All(nnx.Param, nnx.PathContains("engram")))
    assert round((count_parameters(model) - engram) / 1e9) == 552
    assert (engram // 10**9, active_parameters(model) // 10**9) == (196, 16)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("attention", {"kv_layers": (2,)}, "layer 0 reads entries of ratio 2"),
        ("attention", {"index_layers": (0, 3)}, "must be among index_layers"),
        ("attention", {"candidates": mj.CandidateConfig(layer=1)}, "candidates.layer"),
        ("attention", {"candidates": mj.CandidateConfig(layer=0)}, "need one ratio"),
        ("attention", {"candidates": mj.CandidateConfig(layer=2, blocks=1)}, "keep more blocks"),
        ("engram", {"buckets": 2**24 - 9}, "too many"),
        (None, {"engram": mj.EngramConfig(layers=(4,))}, "engram.layers"),
        (None, {"num_layers": 5}, "one entry for each"),
        (None, {"block": "pre_norm"}, "need each other"),
        (None, {"mtp": True}, "takes no mtp"),
    ],
)
def test_what_cannot_work_is_refused(part, changes, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(getattr(SMALL, part) if part else SMALL, **changes)
