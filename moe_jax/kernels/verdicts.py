"""What `moe-jax bench` found on a kind of device."""

from typing import NamedTuple


class Verdict(NamedTuple):
    """For one operation."""

    passed: tuple[str, ...] = ()
    """Implementations that gave the reference's results, the fastest first."""
    failed: tuple[str, ...] = ()
    """Those that gave other results, raised, crashed or hung."""


def verdict_for(operation: str, device_kind: str) -> Verdict:
    """Empty if nothing is known."""
    return Verdict()
