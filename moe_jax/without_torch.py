"""Where torch is installed, transformers takes seconds to import it, even for a tokenizer."""

import contextlib
import sys
from collections.abc import Iterator

_is_unneeded = False


def declare_torch_unneeded() -> None:
    """For a command, whose process is ours. transformers will have no models in it."""
    global _is_unneeded
    _is_unneeded = True


def unneeded_torch_hidden() -> contextlib.AbstractContextManager[None]:
    """Around transformers' import, which is when it looks for torch."""
    return hidden("torch") if _is_unneeded else hidden()


@contextlib.contextmanager
def hidden(*modules: str) -> Iterator[None]:
    """Those that are not loaded yet seem not to be installed."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
