"""Settings for the whole process, which a command may make and the library may not."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Iterator

from moe_jax.without_torch import hidden

TENSORBOARD_EXTRAS = ("torch", "boto3", "google.cloud.storage", "comet_ml")
"""tensorboardX loads whichever of these are installed, which takes seconds. Scalars need none."""


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects, and Python would search them for cycles."""
    gc.set_threshold(200_000, 20, 100)


@contextlib.contextmanager
def failing_without_teardown() -> Iterator[None]:
    """Among several hosts, a failed save leaves threads that would abort Python's teardown."""
    status = None

    @atexit.register  # Before JAX's own, so that it runs after the hosts have parted.
    def leave() -> None:
        if status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        yield
    except SystemExit as ending:
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized() and isinstance(ending.code, int):
            status = ending.code
        raise


def import_bare_tensorboard() -> None:
    """Call it before any thread starts."""
    with hidden(*TENSORBOARD_EXTRAS):
        importlib.import_module("tensorboardX")
