"""What the commands print."""

import functools
import re
from collections.abc import Callable
from typing import Any

import typer

from moe_jax.errors import InputError


def printable(text: str) -> str:
    """Control characters in a sample or a file name must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input and failed file access end in one message, without a traceback."""

    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (InputError, OSError) as error:
            typer.echo(printable(f"error: {error}"), err=True)
            raise typer.Exit(1) from error

    return wrapped
