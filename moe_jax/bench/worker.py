"""A process that owns the device, so that a kernel that hangs or crashes takes only that."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from moe_jax.train.chips import claim_gpu_memory

ONE_TPU_CHIP = {
    "TPU_VISIBLE_CHIPS": "0",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
}
"""Without these, libtpu waits for the other hosts of its pod."""
OF_THE_POD = ("MEGASCALE_", "TPU_PROCESS_ADDRESSES", "TPU_TOPOLOGY")


class JobError(Exception):
    pass


class Worker:
    """Starts when it is needed, and again after each failure, which may have spoilt the device."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, args))
            has_answer = self._pipe.poll(max(seconds, 0))
            result, failure = (
                self._pipe.recv() if has_answer else (None, f"no answer in {seconds:.0f} s")
            )
        except (EOFError, ConnectionError):
            self._process.join(1)
            result, failure = None, f"the process ended with status {self._process.exitcode}"
        if failure:
            self.close()
            raise JobError(failure)
        return result

    def close(self) -> None:
        """Frees the device for another process."""
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _take_one_device()
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((function(*args), None))
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {str(error).strip()[:300]}"))


def _end_with_parent() -> None:
    """A hung kernel would otherwise hold the device after its parent was killed."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


def _take_one_device() -> None:
    chips = os.environ.get("TPU_VISIBLE_CHIPS") or "0"
    for name in [name for name in os.environ if name.startswith(OF_THE_POD)]:
        del os.environ[name]
    os.environ |= ONE_TPU_CHIP | {"TPU_VISIBLE_CHIPS": chips.split(",")[0]}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves memory for torch.
    claim_gpu_memory()
