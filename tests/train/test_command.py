"""How the command starts."""

import subprocess
import sys

import jax
import pytest

from moe_jax.cli import app
from moe_jax.cli.caching import LEAST_SECONDS, keep_compiled_programs
from moe_jax.cli.console import printable

ALL_HELP = """
import sys
from moe_jax.cli import app

for command in ([], *([name] for name in sys.argv[1:])):
    app([*command, "--help"], standalone_mode=False)
sys.exit(", ".join({"jax", "numpy", "matplotlib"} & set(sys.modules)) or 0)
"""
BARE_TENSORBOARD = """
import sys
from moe_jax.cli.startup import import_bare_tensorboard

import_bare_tensorboard()
assert "tensorboardX.event_file_writer" in sys.modules
assert not {"torch", "google.auth", "google.cloud.storage"} & set(sys.modules)
import google.cloud.storage
"""


def test_tensorboard_loads_no_other_framework_and_hides_none():
    subprocess.run([sys.executable, "-c", BARE_TENSORBOARD], check=True, timeout=120)


def test_help_imports_nothing_slow():
    names = [command.name for command in app.registered_commands]
    command = [sys.executable, "-c", ALL_HELP, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage:") == 1 + len(names)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the cache's place through XDG")
@pytest.mark.parametrize(("chosen", "enabled"), [(None, True), ("mine", True), (None, False)])
def test_the_cache_is_private_and_yields_to_jaxs_settings(chosen, enabled, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"jax_compilation_cache_dir": chosen, "jax_enable_compilation_cache": enabled}
    before = {name: jax.config.values[name] for name in (*settings, LEAST_SECONDS)}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        keep_compiled_programs()
        place = jax.config.jax_compilation_cache_dir
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    if chosen is None and enabled:
        assert place == str(tmp_path / "moe-jax")
        assert (tmp_path / "moe-jax").stat().st_mode & 0o777 == 0o700
    else:
        assert (place, list(tmp_path.iterdir())) == (chosen, [])


def test_control_characters_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\ufffd[2J\tb\n"
