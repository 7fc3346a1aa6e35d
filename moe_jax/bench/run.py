"""Runs the jobs within a time limit, keeps the verdict, and sets each beside the peers."""

import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from moe_jax.bench.jobs import LIMIT, Device, Job
from moe_jax.bench.measure import measure, prepare
from moe_jax.bench.steps import WholeStep
from moe_jax.bench.worker import JobError, Worker
from moe_jax.kernels.verdicts import STATUSES, Finding, keep
from moe_jax.train.chips import find_chip

JOB_SECONDS, QUICK_JOB_SECONDS, STEP_SECONDS = 120, 45, 300
OUT_OF_MEMORY = re.compile(
    r"out of memory(?! in memory space [vs]mem)|OUT_OF_MEMORY|allocating device buffer", re.I
)
"""Another process may hold the device, so this says nothing of a kernel. On-chip memory does."""
Row = dict[str, Any]


def run_jobs(
    worker: Worker, device: Device, jobs: Sequence[Job], deadline: float, *, quick: bool = False
) -> Iterator[Row]:
    """A row's `status` is "ok", "failed", "unsupported" or "skipped".

    The deadline is on `time.monotonic`. `quick` does only what a verdict needs.
    """
    for job in jobs:
        row: Row = {name: getattr(job, name) for name in job._fields if name != "problem"}
        row["sizes"] = {k: v for k, v in vars(job.problem).items() if k != "model"}
        if isinstance(job.problem, WholeStep):
            worker.close()  # A new process has all of the memory, and reads the verdict so far.
            row |= _attempt(worker, job, deadline, STEP_SECONDS, quick)
            worker.close()
        else:
            row |= _attempt(
                worker, job, deadline, QUICK_JOB_SECONDS if quick else JOB_SECONDS, quick
            )
            is_default = not (job.is_peer or job.tiles) and job.dtype == device.dtype
            if is_default and row["status"] in STATUSES:
                names = job.problem.operation, job.implementation, job.case, row["status"]
                keep(device.kind, Finding(*names, row.get("seconds", 0.0)))
        yield row


def _attempt(worker: Worker, job: Job, deadline: float, seconds: float, quick: bool) -> Row:
    def run(function: Any, limit: float) -> Any:
        if (left := deadline - time.monotonic()) <= 0:
            raise JobError
        return worker.run(function, job, seconds=min(left, limit))

    is_prepared = False
    try:
        run(prepare, JOB_SECONDS)
        is_prepared = True
        return {"status": "ok", "reason": None} | run(partial(measure, quick=quick), seconds)
    except JobError as error:
        if time.monotonic() >= deadline:
            return {"status": "skipped", "reason": "out of time"}
        if not is_prepared:
            return {"status": "skipped", "reason": f"no reference: {error}"}
        status = "skipped" if OUT_OF_MEMORY.search(str(error)) else "failed"
        return {"status": status, "reason": str(error)}


def add_ratios(rows: Sequence[Row], device: Device) -> None:
    done, chip = [row for row in rows if row["status"] == "ok"], find_chip(device.kind)
    for row in done:
        limits = [other["tflops"] for other in done if other["case"] == LIMIT]
        peers = [x["tflops"] for x in done if x["is_peer"] and x["case"] == row["case"]]
        if limits:
            row["of_dense"] = row["tflops"] / limits[0]
        if peers and not row["is_peer"]:
            row["over_best_peer"] = row["tflops"] / max(peers)
        if chip and "tokens_per_second" in row:
            row["mfu"] = row["tflops"] * 1e12 / chip.flops
