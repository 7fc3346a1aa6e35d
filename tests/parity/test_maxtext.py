"""DeepSeek-V4.1 against MaxText 0.2.7. Install it on Python 3.12, and run this with `-m slow`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.hf.families import family_of
from tests.helpers import assert_close, normal, random_tokens, with_gate_scales_joined
from tests.hf.v41 import SETTINGS, tensors, write_v41

pytestmark = pytest.mark.slow
os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText then leaves Google Cloud alone.
TOKENS = random_tokens(0, 2, 37)
THEIR_KEYS = {
    "vocab_size": "vocab_size",
    "base_emb_dim": "hidden_size",
    "base_mlp_dim": "moe_intermediate_size",
    "base_moe_mlp_dim": "moe_intermediate_size",
    "base_num_decoder_layers": "num_hidden_layers",
    "base_num_query_heads": "num_attention_heads",
    "mlp_activations_limit": "swiglu_limit",
    "rope_max_timescale": "rope_theta",
    "compressed_rope_max_timescale": "compress_rope_theta",
    "num_experts": "n_routed_experts",
    "sliding_window_size": "sliding_window",
    "ds41_hc_sinkhorn_iters": "hc_sinkhorn_iters",
    "mhc_expansion_rate": "hc_mult",
    "ds41_kv_source_layers": "kv_source_layer_ids",
    "ds41_index_source_layers": "index_source_layer_ids",
    "ds41_candidate_source_layer": "candidate_source_layer_id",
    "ds41_engram_layers": "engram_layer_ids",
    **{f"indexer_{x}": f"index_{x}" for x in ("n_heads", "head_dim", "topk")},
    **{f"ds41_candidate_{x}": f"candidate_{x}" for x in ("topk_blocks", "block_size")},
    **{
        f"ds41_engram_{x}": f"engram_{x}"
        for x in ("max_ngram_size", "vocab_size", "n_heads", "head_dim", "compressed_vocab_size")
    },
    **{x: x for x in ("head_dim", "qk_rope_head_dim", "q_lora_rank", "o_lora_rank", "o_groups")},
    **{x: x for x in ("num_experts_per_tok", "compress_ratios")},
}


def maxtext(module):
    return pytest.importorskip(f"maxtext.{module}")


def their_model(folder):
    """From the checkpoint's tensors to logits, by way of MaxText's own converter."""
    pyconfig, converter = map(
        maxtext, ("configs.pyconfig", "checkpoint_conversion.utils.param_mapping")
    )
    (folder / "config.json").unlink()  # transformers, which reads the tokenizer, does not know it.
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    config = pyconfig.initialize(
        ["", os.path.join(os.path.dirname(pyconfig.__file__), "base.yml")],
        model_name="deepseek4.1-flash-mini",
        override_model_config=True,
        **{theirs: SETTINGS[ours] for theirs, ours in THEIR_KEYS.items()},
        rope_factor=4,
        original_max_position_embeddings=32,
        tokenizer_path=str(folder),
        base_output_directory=str(folder / "unused"),
        run_name="parity",
        hardware="cpu",
        skip_jax_distributed_system=True,
        enable_checkpointing=False,
        jax_cache_dir="",
        log_config=False,
        scan_layers=False,
        dtype="float32",
        matmul_precision="highest",
        attention="dot_product",
        per_device_batch_size=len(TOKENS),
        max_target_length=TOKENS.shape[1],
        max_prefill_predict_length=4,
    )
    devices = np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes))
    mesh = jax.sharding.Mesh(devices, config.mesh_axes)
    with jax.set_mesh(mesh), nnx.logical_axis_rules(config.logical_axis_rules):
        build = maxtext("models.models").Transformer
        model = jax.eval_shape(lambda: build(config, mesh, None, rngs=nnx.Rngs(0)))
    names = converter.DEEPSEEK_V41_MAXTEXT_TO_HF_PARAM_MAPPING({}, config)
    hooks = converter.DEEPSEEK_V41_MAXTEXT_TO_HF_PARAM_HOOK_FN({}, config)
    assert set(jax.tree.leaves(names)) == set(tensors())

    def logits(stored):
        own = nnx.clone(model)
        variables = {"-".join(map(str, p)): x for p, x in nnx.to_flat_state(nnx.state(own))}
        for key, name in names.items():
            variable, hook = variables[key.partition("-")[2]], hooks.get(key, lambda x, _: x)
            if isinstance(name, list):
                variable.set_value(jnp.stack([hook(stored[x], variable.shape[1:]) for x in name]))
            else:
                variable.set_value(hook(stored[name], variable.shape))
        positions = jnp.broadcast_to(jnp.arange(TOKENS.shape[1]), TOKENS.shape)
        with nnx.logical_axis_rules(config.logical_axis_rules):
            return own(jnp.asarray(TOKENS), positions, enable_dropout=False)

    return logits


def test_logits_and_gradients(tmp_path):
    folder, cotangent = write_v41(tmp_path / "model"), normal(0, *TOKENS.shape, 61)

    def differentiated(function, weights):
        logits, pull_back = jax.vjp(function, weights)
        return logits, *pull_back(cotangent)

    differentiated = jax.jit(differentiated, static_argnums=0)
    graph, params, rest = nnx.split(mj.load_pretrained(folder), nnx.Param, ...)
    expected, their_grads = jax.device_get(differentiated(their_model(folder), tensors()))
    logits, grads = differentiated(lambda x: nnx.merge(graph, x, rest)(TOKENS)[0], params)
    assert_close(logits, expected)
    their_grads = nnx.state(mj.load_pretrained(write_v41(tmp_path / "g", their_grads)), nnx.Param)
    assert_close(*map(with_gate_scales_joined, (grads, their_grads)))


def test_the_published_settings_give_the_shipped_model_and_the_same_rows():
    from moe_jax.hf.fit import differences
    from moe_jax.layers.engram import hash_multipliers, hash_ngrams
    from moe_jax.train.config.load import load_architecture

    published = maxtext("checkpoint_conversion.utils.hf_model_configs").deepseek41_flash_dict
    config = family_of(published).config(published)
    assert not differences(config, load_architecture("v41_flash", [], platform="cpu").model)

    ids, classes = np.random.default_rng(0).integers(0, 99092, (1, 500)), np.arange(99092)
    hasher = maxtext("layers.engram_deepseek41").DeepSeek41NgramHasher
    expected = hasher(classes, 99092, 2, [1, 14], 14, 4, 8, 16_000_000)(ids)[0, 3:]
    recent = np.lib.stride_tricks.sliding_window_view(ids[0], 4)[:, ::-1]
    rows = hash_ngrams(
        jnp.asarray(recent), hash_multipliers(14, 4, 99092), config.engram.primes(14)
    )
    np.testing.assert_array_equal(rows, expected)
