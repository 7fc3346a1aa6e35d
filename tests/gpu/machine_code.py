"""Compiles a program, and reads what ptxas says of each of its Mosaic GPU kernels."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax


class MachineCode(NamedTuple):
    report: str
    ptx: str
    sass: str

    def number(self, pattern):
        return int(re.search(pattern, self.report)[1])


def compile_kernels(function, *args):
    """The compiled program, and the machine code of each of its distinct kernels."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
    ):
        program = jax.jit(function).lower(*args).compile()
        return program, [_disassemble(ptx) for ptx in sorted(Path(folder).glob("*.ptx"))]


def _disassemble(ptx):
    # Mosaic's own dump of the machine code fails when it compiles several kernels at once.
    cubin = ptx.with_suffix(".cubin")
    subprocess.run(["ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True, capture_output=True)
    sass = subprocess.run(["nvdisasm", cubin], check=True, capture_output=True, text=True).stdout
    return MachineCode(ptx.with_suffix(".ptxas").read_text(), ptx.read_text(), sass)
