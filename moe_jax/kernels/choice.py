"""Which implementation an operation uses."""

import contextlib
from collections.abc import Iterator

from moe_jax.kernels.common import device_class

OPERATIONS = ("experts", "dense_attention", "sparse_attention", "indexer")

_recordings: list[dict[str, set[str]]] = []


def candidates(operation: str) -> tuple[str, ...]:
    """The implementations that are installed and made for the current device."""
    return (*({device_class()} & {"gpu", "tpu"}), "xla")


@contextlib.contextmanager
def recording_choices() -> Iterator[dict[str, set[str]]]:
    """The implementations that each operation takes, in what is first traced inside."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
