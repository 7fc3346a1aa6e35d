"""What `moe-jax bench` found on a kind of device, with the versions and kernels in use.

Each finding is a small file in the user's cache, replaced whole. So writers need no lock, and a
damaged file costs one finding, which is then made again.
"""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax

PACKAGES = (
    *("jax", "jaxlib", "libtpu", "libtpu-nightly", "tokamax"),
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)
STATUSES = ("ok", "failed", "unsupported")


class Verdict(NamedTuple):
    """For one operation."""

    passed: tuple[str, ...] = ()
    """Implementations that gave the reference's results, the fastest first."""
    failed: tuple[str, ...] = ()
    """Those that gave other results, raised, crashed or hung."""


class Finding(NamedTuple):
    """Of one implementation in one of the benchmark's cases."""

    operation: str
    implementation: str
    case: str
    status: str
    """One of `STATUSES`."""
    seconds: float = 0.0


_agreed: list[Finding] = []


def verdict_for(operation: str, device_kind: str) -> Verdict:
    """Empty if nothing is known. Several processes go only by what they have agreed on."""
    return judge(operation, _agreed if jax.process_count() > 1 else findings_for(device_kind))


def judge(operation: str, findings: Iterable[Finding]) -> Verdict:
    """One failure, in any case and on any host, fails an implementation."""
    own = [finding for finding in findings if finding.operation == operation]
    failed = {finding.implementation for finding in own if finding.status == "failed"}
    timed = [x for x in own if x.status == "ok" and x.implementation not in failed]
    return Verdict(_fastest_first(timed), tuple(sorted(failed)))


def findings_for(device_kind: str) -> list[Finding]:
    """Read once, so that all of a process's programs choose alike."""
    return list(_read(verdict_folder(device_kind)).values())


def keep(device_kind: str, finding: Finding) -> None:
    """It replaces an earlier one for the same implementation and case."""
    folder = verdict_folder(device_kind)
    _read(folder)[name := _file_name(finding)] = finding
    try:
        make_folder(folder)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".partial", delete=False) as file:
            json.dump(finding._asdict(), file)
        os.replace(file.name, folder / name)
    except OSError as error:
        logging.getLogger(__name__).warning("The verdict holds for this process only: %s", error)


def adopt(findings: Iterable[Finding]) -> None:
    """Every process of a run passes the same ones, so that all compile the same program."""
    _agreed[:] = findings


def verdict_folder(device_kind: str) -> Path:
    # Not platformdirs: `bench` runs where only JAX and Flax are installed.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "moe-jax" / "verdicts" / f"{_slug(device_kind)}-{_fingerprint()}"


def make_folder(folder: Path) -> None:
    # JAX runs the compiled programs that it finds in the top one.
    folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@functools.cache
def _fingerprint(sources: Path = Path(__file__).parent) -> str:
    digest = hashlib.sha256(json.dumps(installed_versions()).encode())
    for source in sorted(sources.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _read(folder: Path) -> dict[str, Finding]:
    return {_file_name(finding): finding for finding in _intact_findings(folder)}


def _intact_findings(folder: Path) -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob("*.json")):
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                finding = Finding(**json.loads(path.read_bytes()))
                has_time = 0 < finding.seconds < math.inf or finding.status != "ok"
                if path.name == _file_name(finding) and finding.status in STATUSES and has_time:
                    yield finding


def _fastest_first(timed: Iterable[Finding]) -> tuple[str, ...]:
    """By the geometric mean of the time over the best, in the cases that had a rival."""
    cases: dict[str, dict[str, float]] = defaultdict(dict)
    for finding in timed:
        cases[finding.case].setdefault(finding.implementation, finding.seconds)

    def slowdown(name: str) -> float:
        contests = (times for times in cases.values() if name in times and len(times) > 1)
        return statistics.geometric_mean([x[name] / min(x.values()) for x in contests] or [1])

    return tuple(sorted(sorted({name for times in cases.values() for name in times}), key=slowdown))


def _file_name(finding: Finding) -> str:
    return ".".join(map(_slug, finding[:3])) + ".json"


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)
