"""Loading, exporting and saving a model. Its files are in the page cache, and end on the disk."""

import dataclasses
import tempfile
from pathlib import Path

import jax
import transformers

import moe_jax as mj
from benchmarks.breadth.case import Case, Trial
from benchmarks.breadth.checkpoints import draw_config, save_random
from benchmarks.breadth.their_commands import sync
from moe_jax.train.run_folder.checkpoints import Checkpoints


def growing_checkpoints(draw):
    """Gives their model and its folder at a scale, which multiplies the experts and vocabulary."""
    config = draw_config(draw, layers=draw.size("layers", 3, 4), experts=(4, 6), vocab=1000)
    experts = config.num_experts

    def at(scale):
        larger = {"num_local_experts": scale * experts, "vocab_size": scale * 1000}
        return save_random(draw, type(config)(**config.to_dict() | larger), f"checkpoint{scale}")

    return at


def sized(call, peer, theirs):
    size = sum(x.nbytes for x in theirs.parameters())
    return Trial(call, {"": peer}, size, f"{size / 2**20:.0f} MiB")


def loading(draw):
    """From bfloat16, as published. transformers may only map a weight, so each page is read."""
    checkpoint = growing_checkpoints(dataclasses.replace(draw, dtype="bfloat16"))

    def trial(scale):
        theirs, folder = checkpoint(scale)

        def call():
            return jax.block_until_ready(mj.load_pretrained(folder, dtype=draw.dtype)).head[...]

        def peer():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=draw.dtype)
            for weight in model.parameters():
                weight.data.view(-1)[:: 4096 // weight.itemsize].sum()
            return model.lm_head.weight

        return sized(call, peer, theirs)

    return trial


def writing(save):
    """Ours syncs its files, so theirs are synced too."""

    def prepare(draw):
        checkpoint = growing_checkpoints(draw)

        def trial(scale):
            theirs, folder = checkpoint(scale)
            ours = mj.load_pretrained(folder, dtype=draw.dtype)

            def call():
                with tempfile.TemporaryDirectory(dir=draw.folder) as out:
                    save(ours, Path(out, "saved"))
                    return bytes_in(out)

            def peer():
                with tempfile.TemporaryDirectory(dir=draw.folder) as out:
                    theirs.save_pretrained(out)
                    sync(out)
                    return bytes_in(out)

            return sized(call, peer, theirs)

        return trial

    return prepare


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def save_checkpoint(model, folder):
    Checkpoints(folder, model.config).save(1, model=model)


CASES = {
    "model/loading": Case(loading),
    "model/exporting": Case(writing(mj.save_pretrained)),
    "model/saving": Case(writing(save_checkpoint)),
}
