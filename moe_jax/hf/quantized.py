"""DeepSeek-V4's quantised matrices: `X.weight` times its sibling `X.scale`."""

from typing import NamedTuple

import numpy as np

from moe_jax.errors import require
from moe_jax.hf.tensors import DTYPES, StoredTensor
from moe_jax.kernels.common import ceil_div

FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
BLOCKS = {"F8_E4M3": (128, 128), "I8": (1, 32)}
"""Values per scale: FP8, and FP4 packed two to a byte."""


class QuantizedTensor(NamedTuple):
    weight: StoredTensor
    scale: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.weight.shape
        return rows, 2 * columns if self.weight.dtype == "I8" else columns

    def read(self) -> np.ndarray:
        values, scale = self.weight.read(), self.scale.read()
        if self.weight.dtype == "I8":
            packed = values.view(np.uint8)
            values = FP4_VALUES[np.stack([packed & 15, packed >> 4], -1)].reshape(self.shape)
        if self.scale.dtype == "U8":
            scale = scale.view(DTYPES["F8_E8M0"])
        rows, columns = BLOCKS[self.weight.dtype]
        scale = scale.astype(np.float32).repeat(rows, 0).repeat(columns, 1)
        return values.astype(np.float32) * scale[: self.shape[0], : self.shape[1]]


Tensor = StoredTensor | QuantizedTensor


def pair_with_scales(stored: dict[str, StoredTensor]) -> dict[str, Tensor]:
    """Joins each quantised matrix with its scale. Any other scale is left to be found unused."""
    tensors: dict[str, Tensor] = dict(stored)
    for name, weight in stored.items():
        if weight.dtype in BLOCKS:
            scale_name = name.removesuffix(".weight") + ".scale"
            require(
                scale_name in stored and len(weight.shape) == 2,
                f"tensor {name} is quantised ({weight.dtype}), and {scale_name} is missing",
            )
            tensors[name] = tensor = QuantizedTensor(weight, stored[scale_name])
            blocks = tuple(map(ceil_div, tensor.shape, BLOCKS[weight.dtype]))
            found = tensors.pop(scale_name).shape
            require(found == blocks, f"tensor {scale_name} has shape {found}, expected {blocks}")
    return tensors
