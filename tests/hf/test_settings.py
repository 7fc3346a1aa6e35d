"""config.json, read and written, without weights."""

import dataclasses
import functools
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe_jax as mj
from moe_jax.hf import training
from moe_jax.hf.families import FAMILIES
from moe_jax.hf.fit import differences, fitting_settings
from moe_jax.hf.settings import read_config
from moe_jax.train.config.load import shipped_names
from tests.helpers import COMPRESSED, GROUPED, V4
from tests.hf.checkpoints import GRANITE_SETTINGS, V4_SETTINGS

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V3_SETTINGS = {
    "model_type": "deepseek_v3",
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163_840,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}


def changed(config, part, **changes):
    return dataclasses.replace(
        config, **{part: dataclasses.replace(getattr(config, part), **changes)}
    )


def test_a_changed_setting_leaves_the_others_as_they_were_published():
    config = changed(read_config("", V3_SETTINGS), "router", top_k=4)
    assert fitting_settings(config, V3_SETTINGS) == V3_SETTINGS | {"num_experts_per_tok": 4}


def test_kimi_k2_is_deepseek_v3():
    kimi = V3_SETTINGS | {"model_type": "kimi_k2"}
    assert read_config("", kimi) == read_config("", V3_SETTINGS)
    assert fitting_settings(read_config("", kimi), kimi) == V3_SETTINGS


@given(st.floats(1.5, 64), st.just(1.0) | st.floats(0.5, 2), st.none() | st.floats(0.1, 1))
def test_servers_derive_latent_attentions_scales_from_the_keys_that_they_read(
    factor, magnitude, scale
):
    rope = mj.Rope(yarn=mj.Yarn(factor, 64, magnitude=magnitude))
    config = changed(read_config("", V3_SETTINGS), "attention", rope=rope, scale=scale)
    keys = fitting_settings(config, {})["rope_scaling"]
    own, of_all = (1 + 0.1 * keys[key] * math.log(factor) for key in ("mscale", "mscale_all_dim"))
    assert own / of_all == pytest.approx(magnitude)
    assert of_all**2 / 12**0.5 == pytest.approx(scale or 12**-0.5)


def test_sglang_reads_yarns_magnitude_as_a_multiple_of_the_usual_one():
    config = changed(
        read_config("", GRANITE_SETTINGS), "attention", rope=mj.Rope(yarn=mj.Yarn(4, 8))
    )
    keys = fitting_settings(config, GRANITE_SETTINGS)["rope_scaling"]
    assert keys["attn_factor"] * (1 + 0.1 * math.log(4)) == pytest.approx(keys["attention_factor"])


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0}},
        {"rope_scaling": YARN | {"factor": None, "original_max_position_embeddings": 16}},
    ],
)
@pytest.mark.parametrize(("rows", "declared"), [(256, 256), (32, 64)])
def test_the_trained_length_is_declared_and_rope_stays_as_it_was(rope, rows, declared):
    known = GRANITE_SETTINGS | {"max_position_embeddings": 64} | rope
    settings = fitting_settings(config := read_config("", known), known, positions=rows)
    assert settings["max_position_embeddings"] == declared
    assert read_config("", settings) == config


def test_yarn_that_a_run_adds_declares_its_whole_length():
    known = GRANITE_SETTINGS | {"max_position_embeddings": 64}
    config = changed(read_config("", known), "attention", rope=mj.Rope(yarn=mj.Yarn(8, 64)))
    assert fitting_settings(config, known, positions=256)["max_position_embeddings"] == 512


LOSS = st.sampled_from([0.0, 0.01])
ROUTERS = st.builds(
    mj.RouterConfig,
    st.just(4),
    st.integers(1, 2),
    select=st.sampled_from(["top_k", "sinkhorn", "gumbel"]),
    loss_scope=st.sampled_from(["batch", "sequence", "all_layers"]),
    straight_through=st.booleans(),
    **dict.fromkeys(["jitter", "expert_loss", "z_loss", "orthogonal_loss"], LOSS),
) | st.just(mj.RouterConfig(4, 2, groups=mj.Groups(2, 2), device_loss=0.1))


@given(ROUTERS)
def test_a_routers_training_settings_are_read_back(router):
    settings = fitting_settings(config := dataclasses.replace(GROUPED, router=router), {})
    settings[training.KEY] = training.training_settings(config, settings)
    assert read_config("", settings).router == router


def test_dspark_is_no_mtp_block():
    settings = V4_SETTINGS | {"num_nextn_predict_layers": 3, "dspark_block_size": 5}
    assert read_config("", settings, ["mtp.0.main_proj.weight"]) == read_config("", V4_SETTINGS)
    changes = fitting_settings(changed(read_config("", settings), "router", top_k=2), settings)
    assert changes == settings | {"num_experts_per_tok": 2}


def test_a_users_own_kind_of_attention_is_not_exported_as_the_one_that_it_extends():
    class Own(mj.AttentionConfig):
        pass

    config = dataclasses.replace(GROUPED, attention=Own(**vars(GROUPED.attention)))
    with pytest.raises(mj.InputError, match="no family"):
        fitting_settings(config, {})


ROPES = st.sampled_from([None, mj.Rope(), mj.Rope(yarn=mj.Yarn(4, 16)), mj.Rope(share=0.5)])
ATTENTIONS = st.builds(
    mj.AttentionConfig,
    **{name: st.just(4) for name in ("num_heads", "num_kv_heads", "head_dim")},
    rope=ROPES,
    window=st.sampled_from([None, 3]),
    qk_norm=st.booleans(),
) | st.builds(mj.LatentAttentionConfig, num_heads=st.just(2), kv_rank=st.just(4), rope=ROPES)
MODELS = st.builds(
    functools.partial(dataclasses.replace, GROUPED, d_dense=8),
    attention=ATTENTIONS | st.just(COMPRESSED),
    router=st.sampled_from([None, GROUPED.router, V4.router]),
    dense_layers=st.sampled_from([(), (1,), (0, 1, 2)]),
    layers_without_ffn=st.sampled_from([(), (2,)]),
    shared_experts=st.integers(0, 1),
    gated=st.booleans(),
    mtp=st.booleans(),
)


@given(MODELS)
def test_any_model_has_settings_that_give_it_back_or_is_told_why_not(config):
    """Every family is tried, at the start of each run too, so none may fail on another's model."""
    try:
        settings = fitting_settings(config, {})
    except mj.InputError as error:
        assert "no family" in str(error)
    else:
        assert not differences(read_config("", json.loads(json.dumps(settings))), config)


def test_the_manual_lists_every_family_and_shipped_config():
    docs = Path(__file__).parents[2] / "docs"
    for page, names in [("checkpoints.md", FAMILIES), ("training.md", shipped_names())]:
        listed = re.findall(r"`(\w+)`", (docs / page).read_text("utf-8"))
        assert not {name.removesuffix("_text") for name in names} - {*listed}
