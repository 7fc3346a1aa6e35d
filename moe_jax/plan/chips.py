"""Accelerators, with the figures that their makers publish."""

from typing import NamedTuple


class Chip(NamedTuple):
    """As one JAX device."""

    platform: str
    device_kind: str
    memory: float
    """Bytes."""
    flops: float
    """Dense bfloat16, per second."""


CHIPS = {
    "v4": Chip("tpu", "TPU v4", 32 * 2**30, 275e12),
    "v5e": Chip("tpu", "TPU v5 lite", 16 * 2**30, 197e12),
    "v5p": Chip("tpu", "TPU v5p", 95 * 2**30, 459e12),
    "v6e": Chip("tpu", "TPU v6 lite", 32 * 2**30, 918e12),
    "7x": Chip("tpu", "TPU7x", 96 * 2**30, 1153e12),  # A chip is two devices.
    "a100": Chip("cuda", "NVIDIA A100", 80e9, 312e12),
    "h100": Chip("cuda", "NVIDIA H100", 80e9, 989e12),
    "h200": Chip("cuda", "NVIDIA H200", 141e9, 989e12),
}
