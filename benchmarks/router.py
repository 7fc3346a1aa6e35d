"""DeepSeek-V3's routing, forward plus backward, beside transformers' router.

    python -m benchmarks.router

Ours also computes the balance and z losses and the counts; theirs has neither.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3

import moe_jax as mj
from benchmarks.timing import compile_call, describe_machine, median_seconds

ROWS, LENGTH, D_MODEL, EXPERTS, TOP_K = 4, 4096, 1024, 256, 8
CONFIG = mj.RouterConfig.preset("deepseek_v3", z_loss=1e-3)


def objective(logits, bias, cotangent):
    routing, stats = mj.route(logits, CONFIG, bias=bias)
    return (routing.weights * cotangent).sum() + stats.aux_loss, (routing, stats.counts)


def with_product(x, kernel, *rest):
    return objective(mj.router_logits(x, kernel, CONFIG), *rest)


def transformers_calls():
    router = modeling_deepseek_v3.DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=D_MODEL))
    torch.nn.init.normal_(router.weight, std=D_MODEL**-0.5)
    router.e_score_correction_bias.normal_(std=0.01)
    x = torch.randn(ROWS * LENGTH, D_MODEL, requires_grad=True)
    logits = torch.randn(len(x), EXPERTS, requires_grad=True)
    cotangent = torch.randn(len(x), TOP_K)

    def after_logits():
        with mock.patch.object(modeling_deepseek_v3.F, "linear", lambda *_: logits):
            torch.autograd.grad(router(x)[1], logits, cotangent)

    return after_logits, lambda: torch.autograd.grad(router(x)[1], [x, router.weight], cotangent)


def main():
    def normal(*shape):
        return jax.random.normal(jax.random.key(shape[-1]), shape)

    logits = normal(ROWS, LENGTH, EXPERTS)
    rest = 0.01 * normal(EXPERTS), normal(ROWS, LENGTH, TOP_K)
    operands = normal(ROWS, LENGTH, D_MODEL), normal(D_MODEL, EXPERTS) * D_MODEL**-0.5
    ours, temporaries = compile_call(jax.value_and_grad(objective, has_aux=True), logits, *rest)
    whole, _ = compile_call(jax.value_and_grad(with_product, (0, 1), True), *operands, *rest)
    limit, _ = compile_call(
        jax.value_and_grad(lambda z: jnp.sum(jax.lax.top_k(jax.nn.sigmoid(z), TOP_K)[0])), logits
    )
    peer, whole_peer = transformers_calls()
    calls = {"ours": ours, "peer": peer, "limit": limit, "whole": whole, "whole_peer": whole_peer}
    ms = {name: 1e3 * seconds for name, seconds in median_seconds(calls, 15).items()}

    print(describe_machine())
    print(
        f"after the logits: {ms['ours']:.0f} ms, transformers {ms['peer']:.0f} ms"
        f" ({ms['peer'] / ms['ours']:.2f}x); a bare sigmoid and top-k {ms['limit']:.0f} ms"
    )
    print(
        f"with the product: {ms['whole']:.0f} ms, transformers {ms['whole_peer']:.0f} ms"
        f" ({ms['whole_peer'] / ms['whole']:.2f}x)"
    )
    print(
        f"temporaries {temporaries:.0f} MiB; one [T, K, E] array is {logits.nbytes * TOP_K >> 20}"
    )


if __name__ == "__main__":
    main()
