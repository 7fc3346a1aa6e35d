"""The decoder's options for hybrid models, and the norms, against plain NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.layers.layer import Init
from moe_jax.layers.norms import NORMS
from moe_jax.models.upcycle import upcycled_config
from tests.helpers import GROUPED, assert_close, normal, random_tokens, randomized, tiny_model

HYBRID = dataclasses.replace(
    GROUPED,
    attention=mj.AttentionConfig(
        num_heads=2,
        num_kv_heads=1,
        head_dim=5,
        value_dim=3,
        rope=None,
        qk_norm="zero_centered",
        output_gate=True,
    ),
    attention_cycle=("grouped", "none", "none"),
    layers_without_ffn=(0,),
    dense_layers=(2,),
    d_dense=7,
    router=mj.RouterConfig(4, 2),
    d_latent=6,
    gated=False,
    activation="relu2",
    norm="zero_centered",
)
TOKENS = random_tokens(0, 1, 9)


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def plain_logits(w, tokens):
    def norm(x, weights):
        return rms(x) * (1 + weights["gain"])

    x, (first, second, third) = w["embedding"][tokens], w["layers"]["prefix"].values()
    assert (set(first), set(second)) == ({"attention", "attention_norm"}, {"ffn", "ffn_norm"})

    h, a = norm(x, first["attention_norm"]), first["attention"]
    q, k, v, gate = (h @ a[name]["kernel"] for name in ("query", "key", "value", "gate"))
    q, k = norm(q.reshape(9, 2, 5), a["query_norm"]), norm(k, a["key_norm"])
    logits = np.where(np.tri(9, dtype=bool)[:, None], q @ k.T / 5**0.5, -np.inf)
    x = x + (softmax(logits) @ v).reshape(9, 6) / (1 + np.exp(-gate)) @ a["output"]["kernel"]

    h, moe = norm(x, second["ffn_norm"]), second["ffn"]
    logits = h @ moe["router"]["kernel"]
    weights = softmax(np.where(logits >= np.sort(logits)[:, -2:-1], logits, -np.inf))
    hidden = np.maximum(h @ moe["latent_down"]["kernel"] @ moe["experts"]["up"], 0) ** 2
    mixed = np.einsum("te,etd->td", weights, hidden @ moe["experts"]["down"])
    x = x + mixed @ moe["latent_up"]["kernel"]

    h, mlp = norm(x, third["ffn_norm"]), third["ffn"]
    x = x + np.maximum(h @ mlp["up"]["kernel"], 0) ** 2 @ mlp["down"]["kernel"]
    return norm(x, w["readout"]["norm"]) @ w["head"].T


def test_layers_of_one_sublayer_in_training_and_decoding():
    model = tiny_model(HYBRID)
    expected = plain_logits(jax.device_get(nnx.to_pure_dict(nnx.state(model))), TOKENS[0])
    logits, stats = model(TOKENS)
    assert_close(logits[0], expected)
    assert stats.counts.shape == (1, 4)
    cache = model.init_cache(1, 9)
    for part in np.split(np.arange(9), 3):
        logits, cache = model.decode(TOKENS[:, part], cache)
        assert_close(logits[0], expected[part])


def test_layer_norm():
    norm, x = randomized(lambda rngs: NORMS["layer"](8, Init(rngs))), 3 + normal(0, 5, 8)
    assert_close(norm(x), rms(x - x.mean(-1, keepdims=True)) * norm.gain[...] + norm.bias[...])


def test_a_zero_centered_gain_counts_though_bfloat16_would_round_one_plus_it():
    norm = NORMS["zero_centered"](2, Init(nnx.Rngs(0), jnp.bfloat16))
    norm.gain[...] += 2.0**-10
    assert_close(norm(jnp.ones(2)), np.full(2, 1 + 2.0**-10), 1e-6)


def test_a_limit_on_the_routed_experts_alone():
    changes = {"swiglu_limit": 2.0, "swiglu_limit_routed_only": True, "shared_experts": 1}
    model = tiny_model(dataclasses.replace(GROUPED, dense_layers=(2,), d_dense=4, **changes))
    moe, _, mlp = (block.ffn for block in model.layers.prefix)
    assert [part.activation.limit for part in (moe.experts, moe.shared, mlp)] == [2, None, None]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers_without_ffn": (1,)}, "layer 1 is empty"),
        ({"layers_without_ffn": (3,)}, "must lie in"),
        ({"swiglu_limit": 7.0}, "need gated=True"),
        ({"block": "sandwich"}, "no layer without attention"),
        ({"full_attention": mj.LatentAttentionConfig(num_heads=1, kv_rank=2)}, "must be grouped"),
        ({"norm": "batch"}, "norm must be one of"),
        ({"d_dense": None}, "d_dense must be"),
    ],
)
def test_an_impossible_hybrid_is_refused(changes, message):
    with pytest.raises(mj.InputError, match=message):
        dataclasses.replace(HYBRID, **changes)


@pytest.mark.parametrize("changes", [{"block": "sandwich"}, {"d_latent": 8}])
def test_upcycling_refuses_what_would_change_the_outputs(changes):
    dense = dataclasses.replace(GROUPED, router=None, d_dense=8, **changes)
    with pytest.raises(mj.InputError, match=next(iter(changes))):
        upcycled_config(dense, GROUPED.router)
