"""Keeps the devices busy: each batch is read, and each result fetched, beside a running step."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.data.packing.corpus import Batch
from moe_jax.train.step import TrainState


class FinishedStep(NamedTuple):
    batch: Batch
    metrics: dict[str, Any]
    seconds: float
    """Since its launch, or since the end of the step before if that was later."""


class AsyncSteps(contextlib.ExitStack):
    """Launches `steps` in order. `state` is that after the last one launched.

    Threads read and fetch, because on a GPU a launch may block for most of its step.
    """

    def __init__(
        self,
        state: TrainState,
        run_step: Callable[..., tuple[TrainState, dict[str, jax.Array]]],
        read_batch: Callable[[int], Batch],
        steps: range,
    ) -> None:
        super().__init__()
        self.state, self._run_step, self._read_batch = state, run_step, read_batch
        self._steps, self._mesh, self._last_end = steps, jax.sharding.get_mesh(), 0.0
        self._reader, self._fetcher = (self.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        self._batches: dict[int, Future[Batch]] = {}
        self._read_ahead(steps.start)

    def launch(self, step: int) -> Future[FinishedStep]:
        began, batch = time.perf_counter(), self._batches.pop(step).result()
        self._read_ahead(step + 1)
        self.state, measured = self._run_step(self.state, batch, np.int32(step - 1))
        return self._fetcher.submit(self._fetch, batch, measured, began)

    def _read_ahead(self, step: int) -> None:
        def read() -> Batch:
            with jax.set_mesh(None if self._mesh.empty else self._mesh):  # Each thread has its own.
                return self._read_batch(step)

        if step in self._steps:
            self._batches[step] = self._reader.submit(read)

    def _fetch(self, batch: Batch, measured: dict[str, jax.Array], began: float) -> FinishedStep:
        metrics = {name: x.tolist() for name, x in jax.device_get(measured).items()}
        began, self._last_end = max(began, self._last_end), time.perf_counter()
        return FinishedStep(batch, metrics, self._last_end - began)
