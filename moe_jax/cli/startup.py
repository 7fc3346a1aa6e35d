"""Settings for the whole process, which a command may make and the library may not."""

import contextlib
import gc
import importlib
import logging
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
    """When one host's save fails, another's thread goes on, and waits for it in vain.

    Python's teardown would close that thread's connections under it, and then abort.
    """
    try:
        yield
    except SystemExit as ending:
        jax = sys.modules.get("jax")
        if not (jax and jax.distributed.is_initialized() and ending.code):
            raise
        logging.disable()  # The cause has been given.
        sys.stdout.flush()
        sys.stderr.flush()
        jax.distributed.shutdown()
        os._exit(ending.code if isinstance(ending.code, int) else 1)


def import_bare_tensorboard() -> None:
    """Call it before any thread starts."""
    with hidden(*TENSORBOARD_EXTRAS):
        importlib.import_module("tensorboardX")
