"""Settings for the whole process, which a command may make and the library may not."""

import gc
import importlib

from moe_jax.without_torch import hidden

TENSORBOARD_EXTRAS = ("torch", "boto3", "google.cloud.storage", "comet_ml")
"""tensorboardX loads whichever of these are installed, which takes seconds. Scalars need none."""


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects, and Python would search them for cycles."""
    gc.set_threshold(200_000, 20, 100)


def import_bare_tensorboard() -> None:
    """Call it before any thread starts."""
    with hidden(*TENSORBOARD_EXTRAS):
        importlib.import_module("tensorboardX")
