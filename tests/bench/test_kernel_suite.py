"""Which device the tests take, with a stand-in for the probe. No back end is started."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROBE = (
    "from jax._src import hardware_utils\nhardware_utils.has_visible_nvidia_gpu = lambda: True\n"
)
TEST = """
import os, jax, pytest
def test_it():
    pytest.skip(f"{jax.config.values['jax_platforms']} {os.getenv('TPU_SKIP_MDS_QUERY')}")
"""


@pytest.mark.parametrize(
    ("folder", "said", "status"), [("tests/kernels", "cuda,cpu None", 1), ("tests", "cpu 1", 0)]
)
def test_only_the_kernels_suite_takes_a_gpu_and_may_not_skip_it(folder, said, status, tmp_path):
    (kernels := tmp_path / "tests" / "kernels").mkdir(parents=True)
    (kernels / "test_it.py").write_text(TEST)
    conftest = (Path(__file__).parents[1] / "conftest.py").read_text()
    (kernels.parent / "conftest.py").write_text(conftest + PROBE)
    chosen = "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-rs", folder],
        env={name: value for name, value in os.environ.items() if name not in chosen},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (said in result.stdout, result.returncode) == (True, status), result.stdout
