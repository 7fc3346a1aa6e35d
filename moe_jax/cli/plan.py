"""`moe-jax plan`."""

import json
import logging
from typing import Annotated

import typer

from moe_jax.cli.arguments import ConfigArguments, split_arguments
from moe_jax.train.chips import CHIPS


def plan_command(
    arguments: ConfigArguments = None,
    chip: Annotated[str, typer.Option(help=f"One of {', '.join(CHIPS)}.")] = "v5p",
    devices: Annotated[
        int | None,
        typer.Option(min=1, max=2**16, metavar="N", help="Rank the meshes of N devices that fit."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many of them to find.")] = 3,
    slices: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="GPU hosts or TPU slices.  [default: the fewest]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    compile_too: Annotated[
        bool, typer.Option("--compile", help="Also ask XLA's CPU compiler for the memory. Slower.")
    ] = False,
) -> None:
    """Show a training run's memory, traffic and time, without its hardware or its weights."""
    import jax

    from moe_jax.cli import plan_tables as tables
    from moe_jax.errors import require, require_choice
    from moe_jax.plan import make_plan, rank_meshes
    from moe_jax.plan.figures import compiled_memory
    from moe_jax.sharding import simulate_devices
    from moe_jax.train.config.load import load_architecture
    from moe_jax.train.hosts import warn_of_idle_devices

    require_choice("--chip", chip := chip.lower(), CHIPS)
    require(not (devices and compile_too), "--compile is for one mesh: give it without --devices")
    jax.config.update("jax_platforms", "cpu")  # An accelerator here may be in use.
    logging.getLogger("absl").setLevel(logging.ERROR)  # tokamax has no tuning for an absent GPU.
    config = load_architecture(*split_arguments(arguments), platform=CHIPS[chip].platform)
    if devices:
        ranking = rank_meshes(
            config, CHIPS[chip], devices, slices, top=top, on_trace=tables.tracing
        )
        if as_json:
            typer.echo(json.dumps(tables.ranking_values(config, ranking, chip), indent=2))
        else:
            tables.print_ranking(config, ranking, chip)
        return
    if compile_too:
        simulate_devices(config.mesh.devices)
    warn_of_idle_devices(config)
    plan = make_plan(config, CHIPS[chip], slices)
    compiled = compiled_memory(config) if compile_too else None
    if as_json:
        typer.echo(json.dumps(tables.plan_values(config, plan, chip, compiled), indent=2))
    else:
        tables.print_plan(config, plan, chip, compiled)
