"""Each layer, forward plus backward, taken from a model that has it."""

import bisect
from functools import partial

import jax
import numpy as np
from flax import nnx

from benchmarks.breadth.case import Case, Trial, as_jax, our_gradients, their_gradients
from benchmarks.breadth.checkpoints import (
    ATTENTIONS,
    arguments_of,
    both_models,
    draw_config,
    in_each_setting,
)
from benchmarks.breadth.functions import unordered

NAMES = "linear_attn", "mamba", "self_attn"
"""Of a block's attention, in transformers."""


def output_of(layer, x):
    return layer(x)[0]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def router(draw):
    """Qwen3's softmax."""
    config = draw_config(draw, experts=(32, 160), d_expert=(32, 32), vocab=256)
    (ours, theirs), least = both_models(draw, config), draw.size("tokens", 800, 1600)
    own, other = ours.layers.prefix[0].ffn.router, theirs.model.layers[0].mlp.gate

    def trial(scale):
        x = draw.normal(scale * least, config.hidden_size)
        cotangent = draw.normal(len(x), config.num_experts_per_tok)
        call = our_gradients(lambda own, x: own(x)[0].weights, cotangent, own, as_jax(x))
        peer = their_gradients(lambda x: other(x)[1], cotangent, x, module=other)
        return Trial(*unordered(call, peer), len(x), f"{len(x)} tokens")

    return trial


def moe(draw, implementations=("grouped_mm", "eager"), **sizes):
    config = draw_config(draw, vocab=256, **sizes)
    (ours, theirs), least = both_models(draw, config), draw.size("tokens", 80, 200)
    own, other = ours.layers.prefix[0].ffn, theirs.model.layers[0].mlp

    def trial(scale):
        x = draw.normal(1, scale * least, config.hidden_size)
        peer = partial(their_gradients, lambda x: first(other(x)), x, x, module=other)
        peers = in_each_setting(theirs, peer, attention=False, experts=implementations)
        return Trial(our_gradients(output_of, x, own, as_jax(x)), peers, scale, tokens(x))

    return trial


def attention(draw, kind):
    config = draw_config(draw, kind, experts=(4, 4), d_expert=(32, 32), vocab=256)
    (ours, theirs), least = both_models(draw, config), draw.size("tokens", 200, 300)
    own, block = ours.layers.prefix[0].attention, theirs.model.layers[0]
    other = next(filter(None, (getattr(block, x, None) for x in NAMES)))
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(own, nnx.Param)))
    work = partial(flops, weights, [own.config])

    def trial(scale):
        x = draw.normal(1, length_for(work, scale * work(least)), config.hidden_size)

        def peer():
            args, kwargs = arguments_of(other, theirs, x.shape[1])
            return their_gradients(lambda x: first(other(x, *args, **kwargs)), x, x, module=other)

        is_recurrent = hasattr(own.config, "conv_width")
        peers = in_each_setting(theirs, peer, attention=not is_recurrent, experts=["eager"])
        call = our_gradients(output_of, x, own, as_jax(x))
        return Trial(call, peers, work(x.shape[1]), tokens(x))

    return trial


def flops(weights, attentions, length):
    """Of a forward pass in which each token meets so many weights."""
    seen = np.arange(length) + 1
    return length * (2 * weights + sum(sum(x.flops(seen).values()) for x in attentions))


def length_for(work, amount):
    return bisect.bisect_left(range(2**14), amount, lo=1, key=work)


def tokens(x):
    return f"{x.shape[1]} tokens"


CASES = {
    "layer/router": Case(router),
    "layer/experts": Case(moe),
    # With so many, "eager" is many times slower.
    "layer/narrow_experts": Case(
        partial(moe, implementations=["grouped_mm"], experts=(96, 256), d_expert=(64, 128))
    ),
    **{f"layer/{kind}": Case(partial(attention, kind=kind)) for kind in ATTENTIONS},
}
