"""`moe-jax eval`."""

import contextlib
from typing import Annotated

import typer

from moe_jax.cli.arguments import ModelArguments, Simulate, split_arguments


def evaluate_command(
    arguments: ModelArguments = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="Score only this many rows, and print each one's loss."),
    ] = None,
    held_out: Annotated[
        bool,
        typer.Option("--held-out", help="Score only the end of data.path that train holds out."),
    ] = False,
    simulate: Simulate = False,
) -> None:
    """Measure the next-token loss on data.path, cut into rows of train.seq_len tokens.

    For a run folder without data.path=, that is the run's held-out split.
    """
    from moe_jax.cli.source import open_model
    from moe_jax.data.tokenizing import temporary_corpus
    from moe_jax.errors import require
    from moe_jax.train.evaluation import evaluate
    from moe_jax.train.opening import stored_corpus

    source, overrides = split_arguments(arguments)
    has_own_data = any(argument.startswith("data.path=") for argument in overrides)
    with contextlib.ExitStack() as stack:
        config, tokenizer, load, run = stack.enter_context(open_model(source, overrides, simulate))
        if run is not None and not has_own_data:
            corpus, held_out = stored_corpus(run), True
        else:
            tokenized = temporary_corpus(config.data, tokenizer, config.model.vocab_size)
            corpus = stack.enter_context(tokenized)
        if held_out:
            require(
                config.data.held_out, "data.held_out is 0, so nothing is held out; pass data.path="
            )
            corpus = corpus.split(config.data)[1] or corpus

        batches = corpus.batches_in_order(config.train.micro_batch_size, config.train.seq_len, rows)
        result = evaluate(load(), batches)
    require(result.row_targets.any(), "the rows hold no token to predict")
    if rows is not None:
        for row in result.row_targets.nonzero()[0]:
            typer.echo(f"row {row + 1}: {result.row_sums[row] / result.row_targets[row]:.6f}")
    typer.echo(f"loss {result.loss:.6f} nats per token over {result.row_targets.sum():,} targets")
    if result.captured is not None:
        typer.echo(f"indexer captures {result.captured:.1%} of dense attention's mass on entries")
