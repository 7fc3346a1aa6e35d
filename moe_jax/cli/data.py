"""`moe-jax data`."""

from typing import Annotated

import typer

from moe_jax.cli.arguments import ConfigArguments, split_arguments
from moe_jax.cli.console import printable


def data_command(
    arguments: ConfigArguments = None,
    show: Annotated[
        int, typer.Option(min=0, metavar="N", help="Print N samples, with the targets in ⟦ ⟧.")
    ] = 0,
) -> None:
    """Show what a run would read: files, splits, tokens, targets, and what is left out."""
    from moe_jax.data.summary import show_samples, summarize
    from moe_jax.data.tokenizing.write import temporary_corpus
    from moe_jax.train.config.load import load_config

    config, tokenizer = load_config(*split_arguments(arguments), needs_data=True)
    data, plan = config.data, config.train
    with temporary_corpus(data, tokenizer, config.model.vocab_size) as (corpus, record):
        rows = plan.steps * plan.batch_size
        typer.echo(printable(summarize(corpus, record, data, plan.seq_len, rows)))
        for sample in show_samples(corpus, tokenizer, plan.seq_len, show):
            typer.echo(printable(f"\n{sample}"))
        corpus.require_trainable(data, plan.seq_len)
