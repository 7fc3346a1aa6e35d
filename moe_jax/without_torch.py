"""Where torch is installed, transformers takes seconds to import it, even for a tokenizer."""

import contextlib
import sys
from collections.abc import Iterator

_is_unneeded = False


def declare_torch_unneeded() -> None:
    """For a command, whose process is ours. transformers will have no models in it."""
    global _is_unneeded
    _is_unneeded = True


@contextlib.contextmanager
def unneeded_torch_hidden() -> Iterator[None]:
    """Around transformers' import, which is when it looks for torch."""
    if not _is_unneeded or "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
