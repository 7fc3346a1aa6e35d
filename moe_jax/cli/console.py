"""What the commands print."""

import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable
from typing import Any

import typer

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters in a sample must not drive the terminal."""
    return CONTROLS.sub("\ufffd", text)


def escaped(message: str) -> str:
    """`printable` for a message: it shows the control characters, so that a file can be found."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message)


class _EscapedRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return escaped(super().getMessage())


def hide_background_failures() -> None:
    """When a checkpoint fails, each of Orbax's tasks says so, which would bury the one message."""

    def unless_a_task(unraisable: Any) -> None:
        is_late = str(unraisable.exc_value) == "Event loop is closed"
        if not (is_late or inspect.iscoroutine(unraisable.object)):
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = unless_a_task
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input and failed file access end in one message, and no message drives the terminal."""

    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        from moe_jax.errors import InputError

        # Not a formatter, since other libraries log through handlers of their own.
        logging.setLogRecordFactory(_EscapedRecord)
        try:
            command(*args, **kwargs)
        except (InputError, OSError) as error:
            typer.echo(escaped(f"error: {error}"), err=True)
            raise typer.Exit(1) from error

    return wrapped
