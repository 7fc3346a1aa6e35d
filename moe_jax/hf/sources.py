"""Where a checkpoint keeps one of the decoder's arrays, and in what layout."""

import dataclasses
from collections.abc import Callable, Container
from typing import Literal, NamedTuple

import numpy as np


class Part(NamedTuple):
    """One of several arrays that a checkpoint fuses along their output axis, our last."""

    position: int = 0
    sizes: tuple[int, ...] = (1,)
    """Of all the arrays, in order. Only their proportions matter."""
    groups: int | None = 1
    """How often they take turns, such as once per head. None is after every output."""


FIRST_HALF, SECOND_HALF = Part(0, (1, 1)), Part(1, (1, 1))


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor's name, in which `{expert}` stands for each expert in turn."""

    name: str
    layout: Literal["transposed", "same", "grouped"] = "transposed"
    """torch stores a matrix as [out, in]. "grouped" is [groups * out, in]."""
    part: Part = Part()  # noqa: RUF009 (immutable)
    unit_axes: tuple[int, ...] = ()
    """The tensor's axes of size 1 that the array lacks, as in a convolution's [out, 1, width]."""
    derive: Callable[..., np.ndarray] | None = None
    """Gives token ids from the config and the tokenizer's files, where the tensor is absent."""

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.name

    def tensors(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the tensors that hold an array of this shape."""
        names, (position, sizes, _) = [self.name], self.part
        if self.is_per_expert:
            names, shape = [self.name.format(expert=e) for e in range(shape[0])], shape[1:]
        stored = [*shape[:-1], *(size * sum(sizes) // sizes[position] for size in shape[-1:])]
        if self.layout != "same":
            stored[-2:] = reversed(stored[-2:])
        if self.layout == "grouped":
            stored[:2] = [stored[0] * stored[1]]
        for axis in sorted(self.unit_axes):
            stored.insert(axis, 1)
        return dict.fromkeys(names, tuple(stored))

    def view(self, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The array's values in one of those tensors, in order, with the last axis split by group.

        It shares the tensor's memory, so it serves to read and to write.
        """
        tensor, (position, sizes, groups) = tensor.squeeze(self.unit_axes), self.part
        if self.layout == "grouped":
            tensor = tensor.reshape(shape[0], -1, tensor.shape[-1])
        if self.layout != "same" and tensor.ndim > 1:
            tensor = tensor.swapaxes(-1, -2)
        outputs = shape[-1] if shape else 1
        groups = groups or outputs
        width = outputs // groups
        start = width * sum(sizes[:position]) // sizes[position]
        return tensor.reshape(*tensor.shape[:-1], groups, -1)[..., start : start + width]


def as_is(name: str) -> Source:
    return Source(name, "same")


def first_present(sources: list[Source], shape: tuple[int, ...], stored: Container[str]) -> Source:
    """The spelling that the checkpoint uses; failing all, the first, for the error to name."""
    present = (s for s in sources if any(name in stored for name in s.tensors(shape)))
    return next(present, sources[0])
