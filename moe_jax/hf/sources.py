"""Where a checkpoint keeps one of the decoder's arrays, and in what layout."""

import dataclasses
from collections.abc import Container

import numpy as np


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor's name, in which `{expert}` stands for each expert in turn."""

    name: str
    layout: str = "transposed"
    """The "same"; its "even" or "odd" columns; or, of a matrix that torch stores as [out, in], all
    ("transposed"), its "first_half" or "second_half" of rows, or each group's ("grouped")."""

    def tensors(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that make an array of this shape."""
        names = [self.name]
        if self.is_per_expert:
            names, shape = [self.name.format(expert=e) for e in range(shape[0])], shape[1:]
        if self.layout == "grouped":
            shape = shape[0] * shape[2], shape[1]
        else:
            shape = *shape[:-1], *(size * (1 + self.is_half) for size in shape[-1:])
            shape = (*shape[:-2], *shape[-2:][::-1]) if self._is_transposed else shape
        return dict.fromkeys(names, shape)

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.name

    @property
    def is_half(self) -> bool:
        return self.layout in ("first_half", "second_half", "even", "odd")

    @property
    def _is_transposed(self) -> bool:
        return self.layout not in ("same", "even", "odd")

    def orient(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A view of one of those tensors, laid out as its part of an array of this shape."""
        if self.layout == "grouped":
            tensor = tensor.reshape(shape[0], -1, tensor.shape[-1])
        elif self.layout in ("first_half", "second_half"):
            tensor = np.split(tensor, 2, axis=-2)[self.layout == "second_half"]
        elif self.layout in ("even", "odd"):
            tensor = tensor[..., int(self.layout == "odd") :: 2]
        return tensor.swapaxes(-1, -2) if self._is_transposed else tensor


def as_is(name: str) -> Source:
    return Source(name, "same")


def first_present(sources: list[Source], shape: tuple[int, ...], stored: Container[str]) -> Source:
    """The spelling that the checkpoint uses; failing all, the first, for the error to name."""
    present = (s for s in sources if any(name in stored for name in s.tensors(shape)))
    return next(present, sources[0])
