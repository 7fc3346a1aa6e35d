"""`moe-jax train`."""

import time
from pathlib import Path
from typing import Annotated

import jax
import typer
from rich import progress

from moe_jax.cli.arguments import split_arguments
from moe_jax.cli.console import printable
from moe_jax.cli.generate import continue_texts
from moe_jax.models.decoder import Decoder
from moe_jax.train.config import TrainConfig
from moe_jax.train.loop import Metrics, train
from moe_jax.train.models import count_parameters
from moe_jax.train.settings import load_config


def train_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [KEY=VALUE ...]",
            help="A YAML file or a shipped config's name; then overrides, as train.steps=100.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder.  [default: runs/CONFIG]")
    ] = None,
) -> None:
    """Train a model. The same command resumes it."""
    name, overrides = split_arguments(arguments)
    config, tokenizer = load_config(name, overrides)
    out = out or Path("runs", Path(name or "default").stem)
    display = _Display(config.train)
    try:
        model = train(config, tokenizer, out, on_start=display.start, on_step=display.update)
    finally:
        display.stop()
    typer.echo(printable(f"The run is in {out}."))

    if length := config.train.sample_tokens:
        key = jax.random.key(config.train.seed)
        (sample,) = continue_texts(
            model, tokenizer, ["The"], max_new_tokens=length, temperature=0.8, key=key
        )
        typer.echo(printable(f"\nSample:\nThe{sample}"))


class _Display:
    """A progress bar, and a line that stays at each evaluation."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
        )
        self.task = self.bar.add_task("compiling", total=config.steps)
        self.times: list[float] = []

    def start(self, model: Decoder, steps_done: int) -> None:
        resuming = f", resuming after step {steps_done}" if steps_done else ""
        device = jax.devices()[0].device_kind
        typer.echo(f"{count_parameters(model):,} parameters on {device}{resuming}")
        self.times = [time.perf_counter()]
        if steps_done < self.config.steps:
            self.bar.reset(self.task, completed=steps_done)
            self.bar.start()

    def update(self, metrics: Metrics) -> None:
        self.times = [*self.times[-20:], time.perf_counter()]
        tokens = self.config.batch_size * self.config.seq_len * (len(self.times) - 1)
        text = (
            f"loss {metrics['loss']:.3f}  {tokens / (self.times[-1] - self.times[0]):,.0f} tokens/s"
        )
        if "overload" in metrics:
            text += f"  expert overload {max(metrics['overload']):.2f}"
        self.bar.update(self.task, completed=metrics["step"], description=text)
        if "eval_loss" in metrics:
            line = f"step {metrics['step']}: held-out loss {metrics['eval_loss']:.4f}"
            if "indexer_captured" in metrics:
                line += f", indexer captures {metrics['indexer_captured']:.1%}"
            self.bar.console.print(line, highlight=False)

    def stop(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
