"""Runs the command in processes that start quickly, so that a test can afford to kill many."""

import contextlib
import multiprocessing
import os
import sys
import time

import jax

from moe_jax.cli import main

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(
    [__name__, "moe_jax.train.loop.trainer", "moe_jax.train.logs.tensorboard"]
)


@contextlib.contextmanager
def running(scratch, *arguments, prepare=None):
    """`scratch` gets the compilation cache, and the output in said.txt."""
    process = FORKING.Process(target=_run, args=(scratch, list(map(str, arguments)), prepare))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def finished(scratch, *arguments, prepare=None):
    """The exit code and the output."""
    with running(scratch, *arguments, prepare=prepare) as process:
        process.join(240)
        return process.exitcode, (scratch / "said.txt").read_text()


def saved_steps(out):
    return sorted(int(path.name) for path in out.glob("checkpoints/*") if path.name.isdecimal())


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def size_of(file):
    return file.stat().st_size if file.exists() else 0


def _run(scratch, arguments, prepare):
    with (scratch / "said.txt").open("w") as said:
        for stream in (1, 2):
            os.dup2(said.fileno(), stream)
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if prepare is not None:
        prepare()
    sys.argv[1:] = arguments
    main()
