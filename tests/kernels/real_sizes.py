"""Forward and backward passes at published sizes, as functions and the shapes that they take."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

import moe_jax as mj
from moe_jax.kernels.attention import Causal, dense_attention
from moe_jax.kernels.chunks import Span
from moe_jax.kernels.indexer import IndexInputs, select_entries
from moe_jax.kernels.sparse_attention import windowed_sparse_attention
from moe_jax.sharding import Layout
from moe_jax.sharding.params import weight_specs

TOKENS = 16384
half, single, ints = (
    lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    for dtype in (jnp.bfloat16, jnp.float32, jnp.int32)
)


def with_gradients(function):
    def run(*args):
        output, pull_back = jax.vjp(function, *args)
        return output, [d for d in jax.tree.leaves(pull_back(output)) if d.dtype != jax.float0]

    return run


def experts(d_model, d_expert, count, k, limit, stored, implementation):
    up, down = stored(count, d_model, d_expert), stored(count, d_expert, d_model)
    apply = partial(mj.apply_experts, activation=mj.SwiGLU(limit), implementation=implementation)
    choices = ints(TOKENS, k), single(TOKENS, k)
    return with_gradients(apply), half(TOKENS, d_model), *choices, mj.ExpertMatrices(up, up, down)


def attention(heads, entries, top_k, implementation):
    def attend(*operands):
        options = {"window": 128, "scale": 512**-0.5, "implementation": implementation}
        return windowed_sparse_attention(*operands, unique_indices=True, **options)[0]

    visible = ints(1, TOKENS, top_k) if top_k else Span(ints(1, TOKENS), ints(1, TOKENS))
    window = half(1, TOKENS, 512), ints(1, TOKENS)
    queries, table = half(1, TOKENS, heads, 512), half(1, entries, 512)
    return with_gradients(attend), queries, *window, single(heads), table, visible


def indexer(implementation):
    index = IndexInputs(half(1, TOKENS, 64, 128), single(1, TOKENS, 64), half(1, 16384, 128))
    select = partial(select_entries, top_k=512, implementation=implementation)
    return select, index, Span(ints(1, TOKENS), ints(1, TOKENS))


def causal_attention(causal, implementation):
    attend = partial(dense_attention, scale=0.1, causal=causal, implementation=implementation)
    queries, keys = half(1, 4096, 32, 128), half(1, 4096, 4, 128)
    return with_gradients(attend), queries, keys, keys, Span(ints(1, 4096), ints(1, 4096))


OWN_KERNELS = {
    "V4-Flash experts": partial(experts, 4096, 2048, 32, 6, 10.0, half),
    "Qwen3-30B experts": partial(experts, 2048, 768, 128, 8, None, single),
    "narrow experts": partial(experts, 1536, 256, 128, 8, None, half),
    "V4-Flash sparse attention": partial(attention, 64, 16384, 512),
    "V4-Pro sparse attention": partial(attention, 128, 4096, 1024),
    "V4-Flash heavy attention": partial(attention, 64, 512, None),
    "V4-Flash indexer": indexer,
}
KERNEL_NAMES = {
    "experts_matmul",
    "experts_outer",
    "indexer_scores",
    "sparse_attention_forward",
    "sparse_attention_backward",
}
SHIPPED_KERNELS = {
    "Qwen3-30B attention": partial(causal_attention, Causal(None, None)),
    "Qwen3-30B attention, masked": partial(causal_attention, None),
}

V4_FLASH_LAYER = mj.ModelConfig(
    vocab_size=1024,
    d_model=4096,
    num_layers=1,
    attention=mj.CompressedAttentionConfig(),
    router=mj.RouterConfig.preset("deepseek_v4", num_experts=256, top_k=6),
    d_expert=2048,
    shared_experts=1,
    swiglu_limit=10.0,
    hyper_connections=mj.HyperConfig(),
)
QWEN3_LAYER = mj.ModelConfig(
    vocab_size=1024,
    d_model=2048,
    num_layers=1,
    attention=mj.AttentionConfig(num_heads=32, num_kv_heads=4, head_dim=128, qk_norm=True),
    router=mj.RouterConfig(128, 8),
    d_expert=768,
)


def training_step(config, mesh, implementation):
    """Under remat, inside the layers' shard_map. Call it with the mesh set."""

    def step(model, tokens, segment_ids):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        grads = jax.grad(lambda p: mj.lm_loss(nnx.merge(graph, p, rest), tokens, segment_ids)[0])
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads(params))

    def placed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    options = {"dtype": jnp.bfloat16, "implementation": implementation}
    model = jax.eval_shape(lambda: mj.Decoder(config, **options, rngs=nnx.Rngs(0)))
    model = jax.tree.map(placed, model, weight_specs(model, Layout.of(None)))
    tokens = placed(ints(mesh.shape["expert"], 8192), jax.P("expert"))
    return step, model, tokens, tokens
