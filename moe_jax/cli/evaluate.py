"""`moe-jax eval`."""

import math
from typing import Annotated

import typer

from moe_jax.cli.arguments import ModelArguments, Simulate, split_arguments
from moe_jax.cli.console import printable


def evaluate_command(
    arguments: ModelArguments = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="Score only this many sequences, and print each one's loss."),
    ] = None,
    held_out: Annotated[
        bool,
        typer.Option("--held-out", help="Score only the part of data.path that train holds out."),
    ] = False,
    simulate: Simulate = False,
) -> None:
    """Measure the next-token loss on data.path, in sequences of train.seq_len tokens.

    For a run folder without data.path=, that is the run's held-out split. Of a folder with
    splits it is the validation split, or else the test split.
    """
    from moe_jax.cli.source import open_model
    from moe_jax.errors import require
    from moe_jax.train.evaluation import data_to_score, evaluate

    source, overrides = split_arguments(arguments)
    has_path = any(argument.startswith("data.path=") for argument in overrides)
    with (
        open_model(source, overrides, simulate) as (config, tokenizer, load, run),
        data_to_score(config, tokenizer, run, has_path, held_out) as (corpus, notes),
    ):
        for note in notes:
            typer.echo(printable(note), err=True)
        batches = corpus.batches_in_order(config.train.micro_batch_size, config.train.seq_len, rows)
        result = evaluate(load(), batches)
    require(result.target_counts.any(), "the sequences hold no token to predict")
    require(
        math.isfinite(result.loss),
        f"the loss is not finite: the model overflows in train.dtype={config.train.dtype}",
    )
    if rows is not None:
        for row in result.target_counts.nonzero()[0]:
            typer.echo(f"row {row + 1}: {result.loss_sums[row] / result.target_counts[row]:.6f}")
    typer.echo(f"loss {result.loss:.6f} nats per token over {result.target_counts.sum():,} targets")
    if result.captured is not None:
        typer.echo(f"indexer captures {result.captured:.1%} of dense attention's mass on entries")
