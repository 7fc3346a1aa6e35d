"""`moe-jax bench`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from moe_jax.cli.arguments import output_path
from moe_jax.cli.console import printable

COLUMNS = {
    "value_error": ("value\nerror", "{:.0e}"),
    "gradient_error": ("grad\nerror", "{:.0e}"),
    "forward_tflops": ("TFLOP/s\nforward", "{:.3g}"),
    "backward_tflops": ("\nbackward", "{:.3g}"),
    "tflops": ("\nin all", "{:.3g}"),
    "of_dense": ("of\ndense", "{:.0%}"),
    "over_best_peer": ("over\npeers", "{:.2f}x"),
    "tokens_per_second": ("\ntokens/s", "{:,.0f}"),
    "mfu": ("\nMFU", "{:.1%}"),
    "memory_mib": ("\nMiB", "{:.0f}"),
}


def bench_command(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Such as experts-wide. Default: all.")
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also try other tile sizes.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Default: bfloat16; on a CPU, float32.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="What is left then is skipped.")] = 9.5,
    json_path: Annotated[
        Path | None,
        typer.Option(
            "--json",
            parser=output_path,
            metavar="FILE",
            help="Write the JSON here, not after the table.",
        ),
    ] = None,
) -> None:
    """Check each implementation of the heavy operations on this device, then time it.

    The verdict is kept, and models then use the fastest that passed.
    """
    deadline = time.monotonic() + 60 * minutes
    from moe_jax.bench.jobs import describe_device, list_jobs
    from moe_jax.bench.run import JOB_SECONDS, add_ratios, run_jobs
    from moe_jax.bench.worker import JobError, Worker
    from moe_jax.errors import InputError, require, require_choice
    from moe_jax.kernels.verdicts import findings_for, installed_versions, judge, verdict_folder

    require_choice("--dtype", dtype or "float32", ("float32", "bfloat16", "float16"))
    require(not json_path or json_path.parent.is_dir(), f"there is no folder for {json_path}")
    require(not (json_path and json_path.is_dir()), f"{json_path} is a folder; name a file")
    worker, rows = Worker(), []
    try:
        device = worker.run(describe_device, seconds=JOB_SECONDS)
        dtype = dtype or device.dtype
        jobs = list_jobs(device, cases or (), dtype, sweep=sweep)
        for row in run_jobs(worker, device, jobs, deadline):
            rows.append(row)
            outcome = row["status"] + (f" ({row['reason']})" if row["reason"] else "")
            line = f"[{len(rows)}/{len(jobs)}] {row['case']}, {_name(row)}: {outcome}"
            typer.echo(printable(line), err=True)
    except JobError as error:
        raise InputError(f"JAX cannot start: {error}") from error
    finally:
        worker.close()

    add_ratios(rows, device)
    order = list(dict.fromkeys(row["case"] for row in rows))
    rows.sort(key=lambda row: order.index(row["case"]))
    versions = installed_versions()
    _print_table(f"{device.kind}, {dtype}, jax {versions['jax']}", rows)
    verdicts = {name: judge(name, findings_for(device.kind)) for name in device.candidates}
    typer.echo(printable(f"\nThe verdict, fastest first, is in {verdict_folder(device.kind)}:"))
    for operation, (passed, failed) in verdicts.items():
        failures = f"; failed: {', '.join(failed)}" * bool(failed)
        typer.echo(f"  {operation}: {', '.join(passed) or 'none passed so far'}{failures}")
    report = json.dumps(
        {
            "device": {"platform": device.platform, "kind": device.kind, **versions},
            "results": rows,
            "verdicts": {operation: verdict._asdict() for operation, verdict in verdicts.items()},
        }
    )
    if json_path:
        json_path.write_text(report + "\n")
    else:
        typer.echo(report)
    outcomes = {row["status"] for row in rows if not row["is_peer"]}
    if "failed" in outcomes:
        raise typer.Exit(1)
    require("ok" in outcomes, "nothing was checked; the reasons are above")


def _name(row: dict[str, Any]) -> str:
    return " ".join([row["implementation"], *(f"{k}={v}" for k, v in row["tiles"].items())])


def _print_table(title: str, rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    figures = (Column(header, justify="right") for header, _ in COLUMNS.values())
    table = Table("\ncase", "\nimplementation", "\nstatus", *figures, title=title, box=None)
    for row in rows:
        row = row | ({"memory_mib": row["memory_bytes"] / 2**20} if "memory_bytes" in row else {})
        cells = (form.format(row[key]) if key in row else "" for key, (_, form) in COLUMNS.items())
        table.add_row(row["case"], _name(row), row["status"], *cells)
    Console(width=180, markup=False).print(table)
