"""The positional arguments that the commands share: a source, then KEY=VALUE overrides."""

import os
from pathlib import Path
from typing import Annotated

import typer

from moe_jax.cli.console import reporting_errors

ModelArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL [KEY=VALUE ...]",
        help="A run folder or one of its checkpoints, a Hugging Face folder or hub id, or a "
        "config; then any overrides.",
    ),
]
ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE ...]",
        help="A YAML file or a shipped config's name; then overrides, as train.steps=100.",
    ),
]
Simulate = Annotated[
    bool, typer.Option("--simulate", help="Run the mesh.* keys' mesh on simulated CPU devices.")
]


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    first, *rest = arguments or [""]
    if "=" in first and not os.path.exists(first):  # `Path.exists` raises on a long name.
        return None, [first, *rest]
    return first or None, rest


def output_path(value: str | Path) -> Path:
    """Parses where a command writes. As a plain path, gs://bucket would be a folder named gs:."""
    from moe_jax.errors import require_local

    reporting_errors(require_local)(value)
    return Path(value).expanduser()
