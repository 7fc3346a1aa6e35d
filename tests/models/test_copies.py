"""Weights and caches are read where they lie: the compiled programs have no room for a copy."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import moe_jax as mj
from tests.helpers import random_tokens, temporaries

WIDE = mj.ModelConfig(
    vocab_size=8192,
    d_model=1024,
    num_layers=12,
    d_expert=512,
    attention=mj.AttentionConfig(num_heads=8, num_kv_heads=4, head_dim=64),
    router=mj.RouterConfig(16, 2),
)
A_LAYERS_EXPERTS = 16 * 3 * 1024 * 512 * 2


def abstract(change):
    def build():
        model = mj.Decoder(WIDE, dtype="bfloat16", param_dtype="bfloat16", rngs=nnx.Rngs(0))
        change(model)
        return model

    return nnx.eval_shape(build)


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_decoding_loop_copies_no_weights_and_no_cache(format):
    def decode(model, cache):
        def step(_, state):
            ids, cache = state
            results = model.run(advance, ids, None, decoding=True, by_sequence={"past": cache})
            return results.by_token, results.by_sequence

        return lax.fori_loop(0, 9, step, (jnp.zeros((1, 1), jnp.int32), cache))

    def advance(model, ctx, past):
        residual, _, cache = model.residual(ctx, past)
        logits = model.head_on(ctx.layout).logits(model.readout(residual, ctx.layout))
        return mj.sharding.Results(logits.argmax(-1), cache)

    model = abstract(lambda model: format and mj.quantize(model, format))
    cache = jax.eval_shape(lambda: model.layers.init_cache(1, 2**15, model.dtype))
    compiled = jax.jit(decode, donate_argnums=1).lower(model, cache).compile()
    # A layer's keys have 16 MiB, as does a table, and a stacked projection 6.
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2**20


def test_a_lora_step_copies_no_frozen_experts():
    model = abstract(lambda model: mj.add_lora(model, mj.LoRAConfig(), rngs=nnx.Rngs(1)))
    loss = nnx.grad(lambda *a: mj.lm_loss(*a)[0], argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert temporaries(loss, model, random_tokens(0, 1, 32)) < 6 * A_LAYERS_EXPERTS
