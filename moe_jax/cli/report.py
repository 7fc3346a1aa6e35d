"""`moe-jax report`."""

from pathlib import Path
from typing import Annotated

import typer

from moe_jax.cli.arguments import output_path
from moe_jax.cli.console import printable


def report_command(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, finished or not.")
    ],
    out: Annotated[Path, typer.Option(parser=output_path, metavar="FILE", help="The page.")] = Path(
        "report.html"
    ),
) -> None:
    """Draw one or more runs on a self-contained HTML page."""
    from moe_jax.report import write_report

    write_report(folders, out)
    typer.echo(printable(f"Wrote {out}."))
