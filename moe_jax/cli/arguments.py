"""The positional arguments that the commands share: a source, then KEY=VALUE overrides."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.train.config import RunConfig
from moe_jax.train.models import first_model, require_memory, trained_model
from moe_jax.train.run_folder import RunFolder
from moe_jax.train.settings import load_config, override, shipped_names
from moe_jax.train.tokenizer import Tokenizer

ModelArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL [KEY=VALUE ...]",
        help="A run folder, a Hugging Face folder or hub id, or a config; then any overrides.",
    ),
]


def split_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    first, *rest = arguments or [""]
    if "=" in first and not Path(first).exists():
        return None, [first, *rest]
    return first or None, rest


class ModelSource(NamedTuple):
    config: RunConfig
    tokenizer: Tokenizer
    load: Callable[[], Decoder]
    run: RunFolder | None


def open_model(source: str | None, overrides: list[str]) -> ModelSource:
    """Reads the config only, so that a mistake is reported before the weights are loaded."""
    if source is not None and (run := RunFolder(Path(source))).record.exists():
        for key in (argument.partition("=")[0] for argument in overrides):
            require(
                not key.startswith("model") and key != "data.tokenizer",
                f"{key} cannot be set: {source} has its own model and tokenizer",
            )
        config = override(run.config(), overrides)
        return ModelSource(config, run.tokenizer(), lambda: trained_model(run, config), run)

    is_config = source is None or Path(source).is_file() or source in shipped_names()
    if not is_config:
        source, overrides = None, [f"model.pretrained={source}", *overrides]
    config, tokenizer = load_config(source, overrides)
    require(
        source or config.pretrained,
        "name a model: a run folder, a Hugging Face folder or hub id, or model.pretrained=",
    )
    require_memory(config, 2 if config.pretrained and config.train.dtype == "bfloat16" else 4)
    if config.pretrained is None:
        typer.echo(f"{source} is a config, so these weights are untrained.", err=True)
    return ModelSource(config, tokenizer, lambda: first_model(config, config.train.dtype), None)
