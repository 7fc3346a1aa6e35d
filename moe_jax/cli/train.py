"""`moe-jax train`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from moe_jax.cli.arguments import ConfigArguments, Simulate, split_arguments
from moe_jax.cli.startup import import_bare_tensorboard


def train_command(
    arguments: ConfigArguments = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The run's folder, on a disk or as gs://BUCKET/RUN.  [default: runs/CONFIG]",
        ),
    ] = None,
    retune: Annotated[
        bool,
        typer.Option(
            "--retune", help="Resume although the optimizer's settings or the seed differ."
        ),
    ] = False,
    profile: Annotated[
        int, typer.Option(min=0, metavar="N", help="Trace N steps, into the run's folder.")
    ] = 0,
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
    """Train a model. Ctrl-C and SIGTERM save first, and the same command resumes."""
    import jax

    from moe_jax.bench.startup import check_kernels, may_have_accelerator
    from moe_jax.cli.caching import keep_compiled_programs
    from moe_jax.cli.progress import Progress
    from moe_jax.errors import require
    from moe_jax.sharding import simulate_devices
    from moe_jax.train.chips import claim_gpu_memory, overlap_collectives
    from moe_jax.train.config.inherited import resumed_config
    from moe_jax.train.config.load import fit_to_devices, load_config
    from moe_jax.train.generation import closing_sample
    from moe_jax.train.hosts import connect, on_mesh
    from moe_jax.train.loop.signals import Stopped
    from moe_jax.train.loop.startup import stored_corpus
    from moe_jax.train.loop.trainer import train
    from moe_jax.train.run_folder import RunFolder

    name, overrides = split_arguments(arguments)
    run = RunFolder(out or Path("runs", Path(name or "default").stem))
    require(
        coordinator or (processes, process_id) == (None, None),
        "--processes and --process-id need --coordinator",
    )
    if resumes := bool(run.steps_done):
        config, tokenizer = resumed_config(run, name, overrides)
    else:
        config, tokenizer = load_config(name, overrides, needs_data=True)
    if config.train.tensorboard:
        import_bare_tensorboard()
    if simulate:
        own, rest = divmod(config.mesh.devices, processes or 1)
        require(
            not rest, f"{processes} processes must divide the mesh's {config.mesh.devices} devices"
        )
        simulate_devices(own)
    elif may_have_accelerator():  # Before this process takes the devices.
        claim_gpu_memory()
        if config.model.router:
            overlap_collectives()
        if config.train.implementation is None:
            check_kernels(config.model, fp8=config.train.fp8)
    if coordinator:
        connect(coordinator, processes, process_id)
    else:  # Hosts with caches of their own would disagree on whether to compile together.
        keep_compiled_programs()
    platform, devices = jax.default_backend(), jax.device_count()
    config = fit_to_devices(
        config, name, overrides, resumes=resumes, platform=platform, devices=devices
    )

    with on_mesh(config):
        try:
            with contextlib.closing(Progress(config, run)) as progress:
                model = train(
                    config,
                    tokenizer,
                    run.path,
                    retune=retune,
                    profile_steps=profile,
                    on_start=progress.start,
                    on_step=progress.update,
                )
        except Stopped as stopped:
            progress.say(f"{stopped}. The same command resumes.")
            raise typer.Exit(128 + stopped.signal_number) from None
        progress.say(f"The run is in {run.path}.")
        if config.train.sample_tokens:
            sample = closing_sample(model, tokenizer, stored_corpus(run), config)
            progress.say(f"\nSample:\n{sample}")
