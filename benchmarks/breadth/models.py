"""Whole models: prefill, decoding and a training step."""

from functools import partial

import jax
import numpy as np
import peft
import torch
from flax import nnx

import moe_jax as mj
from benchmarks.breadth.case import Case, Trial
from benchmarks.breadth.checkpoints import ATTENTIONS, both_models, draw_config, in_each_setting
from benchmarks.breadth.layers import flops, length_for
from benchmarks.breadth.their_commands import adamw_step, their_lora
from moe_jax.data.packing.corpus import Batch
from moe_jax.train.config import TrainConfig
from moe_jax.train.step import initial_state, make_step


def generating(ours, theirs, prompts, new_tokens, experts=("grouped_mm", "eager")):
    """Both sides' calls, which give the greedy tokens' log-probabilities."""

    def call():
        return np.asarray(mj.generate(ours, prompts.tolist(), max_new_tokens=new_tokens).logprobs)

    @torch.inference_mode()
    def peer():
        ids = torch.tensor(prompts)
        options = {"output_logits": True, "return_dict_in_generate": True}
        result = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options
        )
        return torch.stack(result.logits, 1).log_softmax(-1).amax(-1)

    return call, in_each_setting(theirs, lambda: peer, experts=experts)


def prefill(draw, kind):
    """One prompt, to its first token."""
    config = draw_config(draw, kind, layers=2)
    (ours, theirs), least = both_models(draw, config), draw.size("tokens", 150, 250)
    idle = 1 - draw.shapes["top_k"] / draw.shapes["experts"]
    weights = sum(
        x.numel() * (1 - idle * (x.ndim == 3 and "conv" not in name))
        for name, x in theirs.model.layers.named_parameters()
    )
    work = partial(flops, weights, [spec.attention for spec in ours.config.layer_specs()])

    def trial(scale):
        length = length_for(work, scale * work(least))
        prompts = draw.values.integers(config.vocab_size, size=(1, length))
        return Trial(*generating(ours, theirs, prompts, 1), work(length), f"{length} tokens")

    return trial


def decoding(draw, kind, batch=(1, 1)):
    """After a short prompt. The work is counted in steps, though later ones read more keys."""
    config = draw_config(draw, kind, layers=2)
    (ours, theirs), least = both_models(draw, config), draw.size("new_tokens", 5, 8)
    shape = draw.size("batch", *batch), draw.size("prompt", 4, 12)
    prompts = draw.values.integers(config.vocab_size, size=shape)
    experts = ["grouped_mm", "eager"] + ["batched_mm"] * (len(prompts) == 1)  # It copies weights.

    def trial(scale):
        calls = generating(ours, theirs, prompts, scale * least, experts)
        return Trial(*calls, scale, f"{scale * least} new tokens")

    return trial


def training(draw, lora):
    """The trainer's step, with AdamW. Its rate is too small to part the two sides' losses."""
    config = draw_config(draw, layers=2)
    (ours, theirs), length = both_models(draw, config), draw.size("seq_len", 80, 160)
    if lora := lora and mj.LoRAConfig(draw.size("rank", 4, 16, 4)):
        mj.add_lora(ours, lora, rngs=nnx.Rngs(0))
        peft.get_peft_model(theirs, their_lora(lora.rank))
    else:
        ours = mj.load_pretrained(
            draw.folder / "checkpoint", dtype=draw.dtype, param_dtype="float32", remat=False
        )
        theirs.float()  # Both keep trained weights in float32.
    their_step = adamw_step(theirs)
    train = TrainConfig(
        steps=99, batch_size=1, seq_len=length, learning_rate=1e-8, lora=lora, dtype=draw.dtype
    )
    step = make_step(train)

    def trial(scale):
        tokens = draw.values.integers(config.vocab_size, size=(scale, length), dtype=np.int32)
        state = initial_state(jax.tree.map(jax.numpy.copy, ours), train)

        def call():
            nonlocal state
            state, metrics = step(state, Batch(tokens, np.ones_like(tokens)), np.int32(0))
            return jax.block_until_ready((state, metrics))[1]["cross_entropy"]

        def peer():
            with torch.autocast("cpu", enabled=not lora and draw.dtype == "bfloat16"):
                return their_step(torch.tensor(tokens).long())

        return Trial(call, in_each_setting(theirs, lambda: peer), scale, f"{scale} rows")

    return trial


CASES = {
    **{
        f"model/{task.__name__}/{kind}": Case(partial(task, kind=kind), turn=((i + lead) % 8, 8))
        for task, lead in ((prefill, 0), (decoding, 4))
        for i, kind in enumerate(ATTENTIONS)
    },
    "model/decoding/batch": Case(partial(decoding, kind="gqa", batch=(6, 24)), turn=(0, 2)),
    "model/training": Case(partial(training, lora=None), turn=(1, 2)),
    "model/lora": Case(partial(training, lora=True), "peft"),
}
