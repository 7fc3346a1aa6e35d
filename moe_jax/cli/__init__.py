"""The `moe-jax` command.

JAX takes seconds to import and `--help` needs none of it, so each command imports the library
inside its function.
"""

import logging
import sys

import typer

from moe_jax.cli.bench import bench_command
from moe_jax.cli.console import hide_background_failures, reporting_errors
from moe_jax.cli.data import data_command
from moe_jax.cli.evaluate import evaluate_command
from moe_jax.cli.export import export_command
from moe_jax.cli.generate import generate_command
from moe_jax.cli.harness import harness_command
from moe_jax.cli.plan import plan_command
from moe_jax.cli.report import report_command
from moe_jax.cli.startup import collect_garbage_rarely, failing_without_teardown
from moe_jax.cli.train import train_command
from moe_jax.without_torch import declare_torch_unneeded

app = typer.Typer(
    help="Plan, train, inspect, evaluate, sample and export Mixture-of-Experts language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(reporting_errors(train_command))
app.command("data")(reporting_errors(data_command))
app.command("eval")(reporting_errors(evaluate_command))
app.command("harness")(reporting_errors(harness_command))
app.command("generate")(reporting_errors(generate_command))
app.command("export")(reporting_errors(export_command))
app.command("report")(reporting_errors(report_command))
app.command("plan")(reporting_errors(plan_command))
app.command("bench")(reporting_errors(bench_command))


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("moe_jax").setLevel(logging.INFO)
    hide_background_failures()
    if sys.argv[1:2] != ["harness"]:  # Some of its tasks score with transformers' models.
        declare_torch_unneeded()
    collect_garbage_rarely()
    with failing_without_teardown():
        app(prog_name="moe-jax")
