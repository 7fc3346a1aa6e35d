"""`moe-jax export`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from moe_jax.cli.arguments import ModelArguments, Simulate, open_model, split_arguments
from moe_jax.cli.console import printable
from moe_jax.errors import require_choice
from moe_jax.hf.fit import fitting_settings
from moe_jax.hf.origin import Origin
from moe_jax.hf.save import save_pretrained
from moe_jax.hf.writing import require_free


def export_command(
    out: Annotated[Path, typer.Option(help="The checkpoint's folder.")],
    arguments: ModelArguments = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="float32, bfloat16 or float16. By default nothing is rounded."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint there.")
    ] = False,
    simulate: Simulate = False,
) -> None:
    """Write a Hugging Face checkpoint, with any adapters merged."""
    require_choice("--dtype", dtype, (None, "float32", "bfloat16", "float16"))
    require_free(out.expanduser(), overwrite)
    with open_model(*split_arguments(arguments), simulate) as (config, tokenizer, load, run):
        settings = (run and run.pretrained_settings()) or {
            "eos_token_id": tokenizer.end_of_text,
            "max_position_embeddings": config.train.seq_len,
        }
        fitting_settings(config.model, settings)  # Refuses before the weights are read.
        model = load()
        origin = model.origin or Origin(settings, {})
        model.origin = dataclasses.replace(origin, files=tokenizer.exported_files())
        save_pretrained(model, out, dtype=dtype, overwrite=overwrite)
    family = fitting_settings(config.model, origin.settings)["model_type"]
    typer.echo(printable(f"Wrote a {family} checkpoint to {out}."))
