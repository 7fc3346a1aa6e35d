"""Where a checkpoint keeps one of the decoder's arrays, and in what layout."""

import dataclasses
from collections.abc import Container
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor's name, in which `{expert}` stands for each expert in turn."""

    name: str
    layout: Literal["same", "transposed", "gate_half", "up_half", "grouped"] = "transposed"
    """Torch stores a matrix as [out, in]. A fused one holds the gate's rows, then the up's;
    a grouped one holds each group's rows in turn."""

    def tensors(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that make an array of this shape."""
        names = [self.name]
        if self.is_per_expert:
            names, shape = [self.name.format(expert=e) for e in range(shape[0])], shape[1:]
        if self.layout == "grouped":
            shape = shape[0] * shape[2], shape[1]
        elif self.layout != "same":
            shape = *shape[:-2], shape[-1] * (1 if self.layout == "transposed" else 2), shape[-2]
        return dict.fromkeys(names, shape)

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.name

    def orient(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A view of one of those tensors, laid out as its part of an array of this shape."""
        if self.layout == "grouped":
            tensor = tensor.reshape(shape[0], -1, tensor.shape[-1])
        elif self.layout in ("gate_half", "up_half"):
            tensor = np.split(tensor, 2, axis=-2)[self.layout == "up_half"]
        return tensor if self.layout == "same" else tensor.swapaxes(-1, -2)


def as_is(name: str) -> Source:
    return Source(name, "same")


def first_present(sources: list[Source], shape: tuple[int, ...], stored: Container[str]) -> Source:
    """The spelling that the checkpoint uses; failing all, the first, for the error to name."""
    present = (s for s in sources if any(name in stored for name in s.tensors(shape)))
    return next(present, sources[0])
