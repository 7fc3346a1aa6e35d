import dataclasses
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from moe_jax.bench import jobs, problems, steps, worker
from moe_jax.bench.jobs import Device, Job, list_jobs
from moe_jax.bench.measure import measure
from moe_jax.bench.peers import jax_peer
from moe_jax.bench.run import add_ratios
from moe_jax.bench.tolerance import WrongResultError
from moe_jax.cli import app
from moe_jax.kernels.verdicts import verdict_for
from tests.bench import stand_ins
from tests.helpers import GROUPED, assert_close

TINY = {
    jobs.LIMIT: problems.DenseMatmul(32),
    "sparse": problems.SparseAttention(9, heads=2, width=8, window=4, entries=12, top_k=3),
    "indexer": problems.Indexer(9, heads=2, width=8, entries=12, top_k=3),
    "causal": problems.CausalAttention(9, 2, 1, 8, window=4, value_width=4, sinks=True),
}
DENSE = dataclasses.replace(GROUPED, num_layers=1, router=None, d_dense=8)


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(worker, "Worker", stand_ins.InProcess)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


def test_the_command_prints_a_table_and_json(monkeypatch):
    monkeypatch.setattr(jobs, "CPU", TINY)
    result = bench()
    assert result.exit_code == 0, result.output
    *table, last = result.stdout.splitlines()
    rows = {(row["case"], row["implementation"]): row for row in json.loads(last)["results"]}
    assert {row["status"] for row in rows.values()} == {"ok"}
    assert {case for case, _ in rows} == set(TINY)
    ours, peer = rows["sparse", "xla"], rows["sparse", "dense mask"]
    assert ours["tflops"] == pytest.approx(3.5 * 4 * 9 * 2 * 7 * 8 / 1e12 / ours["seconds"])
    assert ours["over_best_peer"] == pytest.approx(peer["seconds"] / ours["seconds"])
    assert 0 < ours["gradient_error"] < 2e-5
    assert ours["memory_bytes"] > 0
    # Documents of 3 and 6 tokens, in a window of 4; keys 8 wide and values 4.
    assert TINY["causal"].flops == 2 * 2 * (8 + 4) * ((1 + 2 + 3) + (1 + 2 + 3 + 4 + 4 + 4))
    assert "TFLOP/s" in "".join(table)
    assert verdict_for("indexer", "cpu").passed == ("xla",)


def test_a_wrong_kernel_fails_the_command_and_the_verdict(monkeypatch):
    device = stand_ins.device_with("wrong-gradient", "wrong-value", "refuses", "starved", "right")
    monkeypatch.setattr(jobs, "describe_device", lambda: device)
    cases = {jobs.LIMIT: TINY[jobs.LIMIT], "experts": stand_ins.Experts(32)}
    monkeypatch.setattr(jobs, "ACCELERATOR", cases)
    result = bench()
    assert result.exit_code == 1
    assert "wrong-gradient: failed (WrongResultError: gradient[1]" in result.stderr
    assert "wrong-value: failed (WrongResultError: value" in result.stderr
    assert "refuses: unsupported" in result.stderr
    assert "starved: skipped" in result.stderr
    passed, failed = verdict_for("experts", stand_ins.KIND)
    assert (set(passed), failed) == ({"right", "xla"}, ("wrong-gradient", "wrong-value"))


def test_it_fails_if_it_checked_nothing():
    result = bench("--minutes", "0")
    assert result.exit_code == 1
    assert "nothing was checked" in result.stderr


def test_the_peer_computes_the_same():
    experts = problems.Experts(24, d_model=16, d_expert=8, experts=4, top_k=2)
    operands = experts.operands("float32")
    assert_close(jax_peer("lax.ragged_dot", experts)(*operands), experts.call("xla", *operands))


def test_a_whole_step_gives_tokens_per_second_and_mfu():
    row = measure(Job("step", steps.WholeStep(DENSE, rows=2, seq_len=8), "default", "float32"))
    assert row["tokens_per_second"] == pytest.approx(16 / row["seconds"])
    row |= {"status": "ok", "case": "step", "is_peer": False}
    add_ratios([row], Device("gpu", "NVIDIA H100 80GB HBM3", {}))
    # Attention's, the MLP's and the head's matrices; and 4.5 keys a query. Gains are the rest.
    per_token = 6 * 16 * (2 * 32 + 2 * 16 + 3 * 8 + 61) + 12 * 32 * 4.5
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] * per_token / 989e12, rel=0.03)


def test_a_step_that_does_not_learn_fails(monkeypatch):
    monkeypatch.setattr("moe_jax.bench.measure.our_step", lambda *_: lambda: float("nan"))
    with pytest.raises(WrongResultError, match="went from nan"):
        measure(Job("step", steps.WholeStep(DENSE, rows=2, seq_len=8), "default", "float32"))


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_an_accelerator_checks_its_kernels_first(name):
    device = Device(name, "", dict.fromkeys(jobs.OPERATIONS, (name, "xla")))
    queue = list_jobs(device, (), "bfloat16", sweep=True)[1:]
    cases = sum(not case.startswith("step") for case in jobs.ACCELERATOR) - 1
    assert [job.implementation for job in queue[: cases + 1]] == [name] * cases + ["default"]
    assert {job.problem.operation for job in queue if job.tiles} >= {"experts", "indexer"}
    assert not any(job.tiles for job in list_jobs(device, (), "bfloat16", sweep=False))


def test_it_needs_few_packages_and_leaves_the_device_to_its_worker():
    absent = "pydantic platformdirs ruamel tensorboardX transformers torch datasets grain"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "import moe_jax.cli, moe_jax.bench.run, jax\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # Raises once a back end has started."
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
