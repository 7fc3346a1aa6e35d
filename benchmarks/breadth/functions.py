"""The plain functions, forward plus backward."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moe_jax as mj
from benchmarks.breadth.case import Case, Trial, as_jax, our_gradients, their_gradients


def route(draw):
    """DeepSeek-V3's sigmoid scores, bias and groups."""
    groups, d_model = draw.size("groups", 4, 8, 2), draw.size("d_model", 384, 1536, 64)
    count, top_k = groups * draw.size("per_group", 8, 32, 4), draw.size("top_k", 4, 8)
    least = draw.size("tokens", 600, 1200)
    config = mj.RouterConfig(
        count, top_k, score="sigmoid", groups=mj.Groups(groups, groups // 2, rated_by=2), scale=2.5
    )
    router = DeepseekV3TopkRouter(
        transformers.DeepseekV3Config(
            hidden_size=d_model,
            n_routed_experts=count,
            num_experts_per_tok=top_k,
            n_group=groups,
            topk_group=groups // 2,
        )
    )
    router.weight.data = draw.normal(count, d_model, std=d_model**-0.5)
    bias = as_jax(router.e_score_correction_bias.normal_(std=0.01))

    def ours(x, kernel):
        return mj.route(mj.router_logits(x, kernel, config), config, bias=bias)[0].weights

    def trial(scale):
        x, cotangent = draw.normal(scale * least, d_model), draw.normal(scale * least, top_k)
        call = our_gradients(ours, cotangent, as_jax(x), as_jax(router.weight.T))
        peer = their_gradients(lambda x: router(x)[1], cotangent, x, module=router)
        return Trial(*unordered(call, peer), len(x), f"{len(x)} tokens")

    return trial


def unordered(ours, theirs):
    """The two routers list a token's choices in different orders, so a few tokens' are sorted."""
    return lambda: np.sort(np.asarray(ours())[:64]), {"": lambda: theirs()[:64].sort()[0]}


def apply_experts(draw):
    """Under a skew like a trained router's."""
    d_model, width = draw.size("d_model", 384, 1024, 64), draw.size("d_expert", 192, 512, 32)
    count, top_k = draw.size("experts", 6, 24), draw.size("top_k", 1, 4)
    least = draw.size("tokens", 100, 250)
    config = transformers.Qwen3MoeConfig(
        hidden_size=d_model, moe_intermediate_size=width, num_experts=count
    )
    module = Qwen3MoeExperts(config)
    for weight in module.parameters():
        weight.data = draw.normal(*weight.shape, std=0.03)
    gate, up = module.gate_up_proj.mT.chunk(2, -1)
    matrices = mj.ExpertMatrices(*map(as_jax, (gate, up, module.down_proj.mT)))

    def ours(x, weights, matrices, experts):
        return mj.apply_experts(x, experts, weights, matrices)

    def theirs(implementation, experts, x, weights):
        config._experts_implementation = implementation
        return module(x, torch.tensor(experts), weights)

    def trial(scale):
        x, weights = draw.normal(scale * least, d_model), draw.normal(scale * least, top_k)
        keys = draw.values.gumbel(size=(len(x), count)) + 0.8 * draw.values.normal(size=count)
        experts = np.argsort(-keys)[:, :top_k]
        operands = as_jax(x), as_jax(weights), matrices
        peers = {
            name: their_gradients(partial(theirs, name, experts), x, x, weights, module=module)
            for name in ("grouped_mm", "eager")
        }
        call = our_gradients(ours, x, *operands, fixed=(jnp.asarray(experts),))
        return Trial(call, peers, len(x), f"{len(x)} tokens")

    return trial


def their_attention(*qkv, **mask):
    """What transformers calls, with the heads after the tokens as its projections leave them."""
    heads_first = (x.transpose(1, 2) for x in qkv)
    return scaled_dot_product_attention(*heads_first, enable_gqa=True, **mask).transpose(1, 2)


def dense_attention(draw):
    kv_heads, width = draw.size("kv_heads", 1, 3), draw.size("head_dim", 64, 128, 32)
    heads, least = kv_heads * draw.size("group", 2, 4), draw.size("tokens", 500, 800)

    def ours(*qkv):
        return mj.dense_attention(*qkv, mj.Span(0, jnp.arange(qkv[0].shape[1]) + 1))

    def trial(scale):
        length = round(least * scale**0.5)
        qkv = [draw.normal(1, length, count, width) for count in (heads, kv_heads, kv_heads)]
        peer = their_gradients(partial(their_attention, is_causal=True), qkv[0], *qkv)
        call = our_gradients(ours, qkv[0], *map(as_jax, qkv))
        return Trial(call, {"sdpa": peer}, length**2, f"{length} tokens")

    return trial


def sparse_attention(draw):
    """transformers masks the other keys."""
    heads, width = draw.size("heads", 4, 16), draw.size("head_dim", 64, 256, 64)
    count, top_k = draw.size("keys", 1500, 3000), draw.size("top_k", 64, 256, 32)
    least = draw.size("queries", 60, 120)
    keys, values = draw.normal(2, 1, count, 1, width)

    def trial(scale):
        queries = draw.normal(1, scale * least, heads, width)
        indices = torch.rand(1, scale * least, count).topk(top_k).indices

        def theirs(*qkv):
            mask = torch.zeros(1, scale * least, count, dtype=torch.bool).scatter_(2, indices, True)
            return their_attention(*qkv, attn_mask=mask)

        qkv, fixed = (queries, keys, values), (jnp.asarray(indices.numpy()),)
        call = our_gradients(mj.sparse_attention, queries, *map(as_jax, qkv), fixed=fixed)
        peers = {"sdpa": their_gradients(theirs, queries, *qkv)}
        return Trial(call, peers, scale, f"{scale * least} queries")

    return trial


CASES = {
    f"function/{case.__name__}": Case(case)
    for case in (route, apply_experts, dense_attention, sparse_attention)
}
