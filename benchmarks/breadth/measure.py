"""Times a case, and judges its line."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.breadth.case import LARGE, as_numpy

TOLERANCE = {"float32": 0.02, "bfloat16": 0.2}
"""Of the outputs' relative distance. It tells other work from rounding and flipped choices."""
SECONDS, MOST_ROUNDS = 1.0, 9
"""A case's calls take turns twice, and then until either is reached."""


class Line(NamedTuple):
    """Pairs are of the small and the large trial."""

    name: str
    dtype: str
    shapes: dict[str, int]
    sizes: tuple[str, str]
    seconds: tuple[float, float]
    speeds: tuple[float, float]
    """The peer's or limit's time over ours."""
    beside: str
    is_limit: bool
    growth: float
    """That of our time, over that of the work."""

    @property
    def margin(self):
        """Below 1, it is behind or grows faster than its work."""
        return min(*self.speeds, 1 / self.growth)


def timed(call):
    time.sleep(0.01)  # Lets the last contender's threads stop spinning.
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def require_same(ours, theirs, tolerance, setting):
    ours, theirs = as_numpy(ours), as_numpy(theirs)
    if ours.shape != theirs.shape:
        raise AssertionError(f"ours gives {ours.shape}, and the peer ({setting}) {theirs.shape}")
    distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not distance <= tolerance:
        raise AssertionError(f"ours is {distance:.2g} away from the peer ({setting})")


def measure(name, case, draw):
    """Each time is the least of its calls, which take turns. A setting of None is ours."""
    make = case.prepare(draw)
    trials, calls, best = (make(1), make(LARGE)), {}, {}
    with ThreadPoolExecutor(1 if case.is_process else 2) as threads:  # Both sizes compile at once.
        firsts = list(threads.map(timed, [trial.ours for trial in trials]))
    for size, (trial, first) in enumerate(zip(trials, firsts, strict=True)):
        calls[size, None], (best[size, None], expected) = trial.ours, first
        for setting, call in trial.others.items():
            calls[size, setting] = call
            best[size, setting], result = timed(call)
            if not case.is_limit:
                require_same(expected, result, TOLERANCE[draw.dtype], setting)

    def fastest(size):
        return min((best[size, setting], setting) for setting in trials[size].others)

    began, more_work = time.perf_counter(), trials[1].work / trials[0].work
    for turn in range(0 if case.is_process else MOST_ROUNDS):
        for (size, setting), call in calls.items():
            # A slow first call holds little warming up, and a distant setting cannot matter.
            is_distant = best[size, setting] > 2 * fastest(size)[0]
            is_settled = best[size, setting] > 1 or (is_distant and turn > 0)
            if setting is None or not is_settled:
                best[size, setting] = min(best[size, setting], timed(call)[0])
        # A long call meets a quiet moment less often, so a doubtful line gets more turns.
        is_doubtful = best[1, None] / best[0, None] > more_work
        if turn and time.perf_counter() - began > SECONDS * (1 + is_doubtful):
            break

    small, large = seconds = best[0, None], best[1, None]
    return Line(
        name,
        draw.dtype,
        draw.shapes,
        tuple(trial.size for trial in trials),
        seconds,
        tuple(fastest(size)[0] / seconds[size] for size in range(2)),
        f"{case.beside} {fastest(1)[1]}".strip(),
        case.is_limit,
        large / small / more_work,
    )
