"""How fast a run goes, and a profile of where its time is spent."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from moe_jax.models.decoder import Decoder
from moe_jax.train.chips import find_chip
from moe_jax.train.config import RunConfig
from moe_jax.train.flops import flops_per_token


class ThroughputMeter:
    def __init__(self, config: RunConfig, model: Decoder, device_kind: str) -> None:
        self.tokens = config.train.batch_size * config.train.seq_len
        self.seconds_at_peak = None
        if chip := find_chip(device_kind):
            flops = self.tokens * flops_per_token(model, config.train.seq_len)
            self.seconds_at_peak = flops / (config.mesh.devices * chip.flops)

    def read(self, seconds: float, *, compiled: bool) -> dict[str, float]:
        """A step that `compiled` the program says nothing about the rate."""
        timing = {"seconds": seconds}
        if not compiled:
            timing["tokens_per_second"] = self.tokens / seconds
            if self.seconds_at_peak is not None:
                timing["flop_utilisation"] = self.seconds_at_peak / seconds
        return timing


class Profiler(contextlib.ExitStack):
    """Traces `steps` into `folder`, or as many of them as run before it is closed."""

    def __init__(self, folder: Path, steps: range) -> None:
        super().__init__()
        self.folder, self.steps = folder, steps

    def launching(self, step: int) -> contextlib.AbstractContextManager[Any]:
        if step in self.steps[:1]:
            self.enter_context(jax.profiler.trace(self.folder))
        return jax.profiler.StepTraceAnnotation("train", step_num=step)

    def switches_after(self, step: int) -> bool:
        """The device must be idle then, for the trace to hold whole steps."""
        return step + 1 in self.steps[:1] or step in self.steps[-1:]

    def finished(self, step: int) -> None:
        if step in self.steps[-1:]:
            self.close()
