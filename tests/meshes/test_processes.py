"""The command in processes of its own: simulated devices, and two hosts on loopback."""

import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from moe_jax.train.run_folder.saved_steps import RECORD, saved_steps
from tests.helpers import assert_close
from tests.survival.processes import size_of, wait_for
from tests.train.common import TEXT, TINY, metrics, run, weights

OPTIONS = (
    *TINY,
    "model.router={jitter: 0.1, bias_update: sign, top_k: 1}",
    "train.accumulation=2",
    "train.batch_size=8",
    "train.decay=0",  # So that a shorter run is the start of a longer one.
    "train.warmup=0",
    "train.eval_every=3",
    "train.sample_tokens=4",
)
MESH = "mesh.expert=4", "mesh.context=2", "mesh.zigzag=true", "--simulate"


def start(*arguments):
    environment = {name: value for name, value in os.environ.items() if "CPU_DEVICES" not in name}
    command = [sys.executable, "-m", "moe_jax.cli", *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def start_two_hosts(*arguments, second=(), delay=0):
    hosts = "--coordinator", free_address(), "--processes", 2
    first = start("train", *arguments, *hosts, "--process-id", 0)
    time.sleep(delay)
    return first, start("train", *arguments, *second, *hosts, "--process-id", 1)


def two_hosts(*arguments, **options):
    return finish(*start_two_hosts(*arguments, **options))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return f"data.path={tmp_path / 'text.txt'}"


def test_two_processes_train_save_and_resume_as_one(data, bucket, tmp_path):
    alone, shared = tmp_path / "alone", bucket
    sample = run("train", *OPTIONS, data, "--out", alone).partition("Sample:")[2]
    for steps, delay in ((3, 10), (6, 0)):
        # The second host has no data file: it reads its rows from the run's folder.
        arguments = *OPTIONS, *MESH, data, f"train.steps={steps}", "--out", shared
        (said, code), (other, other_code) = two_hosts(
            *arguments, second=["data.path=absent.txt"], delay=delay
        )
        assert (code, other_code) == (0, 0), said + other
    assert "resuming after step 3" in said
    assert sample in said
    assert "Sample" not in other
    assert_close(metrics(shared), metrics(alone))
    assert_close(weights(shared), weights(alone))
    ours, others = ({path.name for path in folder.iterdir()} for folder in (shared, alone))
    assert ours - {".writer"} == others - {".lock"}


def test_a_signal_to_one_host_saves_and_stops_both(data, tmp_path):
    out, endless = tmp_path / "run", ("train.steps=1000000", "train.checkpoint_every=0")
    mesh = "model.num_layers=1", "mesh.expert=2", "--simulate"
    hosts = start_two_hosts(*TINY, *mesh, data, *endless, "--out", out)
    try:
        log = out / "metrics.jsonl"
        wait_for(lambda: size_of(log) or any(host.poll() is not None for host in hosts))
        hosts[1].terminate()
    finally:
        (said, code), (other, other_code) = finish(*hosts)
    assert (code, other_code) == (143, 143), said + other
    assert f"SIGTERM: saved after step {len(metrics(out))}" in said
    assert [path.name for path in (out / "checkpoints").iterdir()] == [str(len(metrics(out)))]
    assert weights(out)


def test_a_save_that_fails_on_one_host_stops_both(data, bucket, bucket_server):
    has_failed = threading.Event()

    def refuse_the_second_host(method, name):
        if "ocdbt.process_1/" in name:
            has_failed.set()
            return 403
        if has_failed.is_set() and name.endswith(RECORD):
            time.sleep(0.05)  # The first host is still saving when the run ends.
        return None

    bucket_server.before = refuse_the_second_host
    keys = "train.steps=1000000", "train.checkpoint_every=0", "train.checkpoint_minutes=0.001"
    mesh = "model.num_layers=1", "mesh.expert=2", "--simulate"
    for said, code in two_hosts(*TINY, *mesh, data, *keys, "--out", bucket):
        assert code == 1, said
        assert "could not be written" in said
        assert "Traceback" not in said
    assert not saved_steps(bucket / "checkpoints")


FAILING_HOST = """
import atexit, sys
from moe_jax.cli.startup import failing_without_teardown
from moe_jax.train.hosts import connect

with failing_without_teardown():
    connect(sys.argv[1], 1, 0)
    atexit.register(print, "torn down")
    print("said", end="")
    sys.exit(3)
"""


def test_a_host_that_fails_tears_nothing_down_under_its_threads():
    command = [sys.executable, "-c", FAILING_HOST, free_address()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (3, "said"), done.stderr


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("data.path=absent.txt", "train.seed=0", "absent.txt: no such file"),
        ("train.seed=0", "train.seed=1", "train.seed was 0 and is now 1 (in process 1)"),
        ("train.seed=0", "--out=elsewhere", "a file system that all processes share"),
    ],
)
def test_one_hosts_error_stops_both(first, second, message, data, tmp_path):
    for said, code in two_hosts(
        *OPTIONS, *MESH, data, first, "--out", tmp_path / "run", second=[second]
    ):
        assert code == 1
        assert message in said
        assert "Traceback" not in said


def test_the_v4_flash_step_lowers_for_256_tpus():
    ((said, code),) = finish(start("plan", "v4_flash", "mesh.fsdp=8", "mesh.expert=32"))
    assert code == 0, said
    assert "290,942,278,866" in said
    assert "all-to-all over expert" in said
    assert "the run fits on v5p" in said


def test_plan_compiles_on_request():
    ((said, code),) = finish(start("plan", *TINY, "mesh.expert=2", "--compile"))
    assert code == 0, said
    assert "XLA's compiler" in said
