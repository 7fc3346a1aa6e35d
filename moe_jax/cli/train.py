"""`moe-jax train`."""

import time
from pathlib import Path
from typing import Annotated

import jax
import typer
from rich import progress
from rich.console import Console

from moe_jax.cli.arguments import ConfigArguments, Simulate, split_arguments
from moe_jax.cli.console import printable
from moe_jax.cli.generate import continue_texts
from moe_jax.errors import require
from moe_jax.models.decoder import Decoder
from moe_jax.sharding import simulate_devices
from moe_jax.sharding.mesh import describe_mesh
from moe_jax.train.config import RunConfig
from moe_jax.train.hosts import connect, is_leader, on_mesh
from moe_jax.train.loop import Metrics, train
from moe_jax.train.models import count_parameters
from moe_jax.train.optimizer import trainable
from moe_jax.train.settings import load_config


def train_command(
    arguments: ConfigArguments = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder.  [default: runs/CONFIG]")
    ] = None,
    simulate: Simulate = False,
    coordinator: Annotated[
        str | None,
        typer.Option(
            help="For several hosts: process 0's HOST:PORT, or auto on a cluster that JAX knows."
        ),
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="How many take part.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="This one's, from 0.")] = None,
) -> None:
    """Train a model. The same command resumes it."""
    name, overrides = split_arguments(arguments)
    config, tokenizer = load_config(name, overrides)
    out = out or Path("runs", Path(name or "default").stem)
    require(
        coordinator or (processes, process_id) == (None, None),
        "--processes and --process-id need --coordinator",
    )
    if simulate:
        own, rest = divmod(config.mesh.devices, processes or 1)
        require(
            not rest, f"{processes} processes must divide the mesh's {config.mesh.devices} devices"
        )
        simulate_devices(own)
    if coordinator:
        connect(coordinator, processes, process_id)

    with on_mesh(config):
        display = _Display(config)
        try:
            model = train(config, tokenizer, out, on_start=display.start, on_step=display.update)
        finally:
            display.stop()
        display.say(f"The run is in {out}.")
        if length := config.train.sample_tokens:
            key = jax.random.key(config.train.seed)
            (sample,) = continue_texts(
                model, tokenizer, ["The"], max_new_tokens=length, temperature=0.8, key=key
            )
            display.say(f"\nSample:\nThe{sample}")


class _Display:
    """A progress bar, and a line that stays at each evaluation. One process shows them."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.mesh = config.train, config.mesh
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(quiet=not is_leader()),
        )
        self.task = self.bar.add_task("compiling", total=self.config.steps)
        self.times: list[float] = []

    def say(self, text: str) -> None:
        if is_leader():
            typer.echo(printable(text))

    def start(self, model: Decoder, steps_done: int) -> None:
        resuming = f", resuming after step {steps_done}" if steps_done else ""
        devices = jax.devices()[0].device_kind
        if jax.device_count() > 1:
            mesh = describe_mesh(self.mesh.sizes)
            devices = (
                f"{self.mesh.devices} of {jax.device_count()} {devices} devices (mesh: {mesh})"
            )
        total, trained = count_parameters(model), count_parameters(model, trainable(self.config))
        share = "" if trained == total else f" ({trained:,} trained)"
        self.say(f"{total:,} parameters{share} on {devices}{resuming}")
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
