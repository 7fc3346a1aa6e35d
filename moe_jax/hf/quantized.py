"""Quantised matrices: codes times a scale per block, which are read as float32."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from moe_jax.errors import require, require_choice
from moe_jax.hf.tensors import DTYPES, StoredTensor
from moe_jax.kernels.common import ceil_div

FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
FP4_BLOCK = 1, 32


class QuantizedTensor(NamedTuple):
    """FP8; or FP4, two to a byte with the low nibble first."""

    codes: StoredTensor
    scale: StoredTensor
    block: tuple[int, ...]
    transposed: bool = False
    """gpt-oss's MXFP4 is [out, in/32, 16], and the matrix that it stands for is [in, out]."""

    @property
    def dtype(self) -> None:
        """It cannot be written back as it was stored."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *outer, columns = self.codes.shape
        if self.transposed:
            columns *= outer.pop()
        return *outer, columns if self.codes.dtype == "F8_E4M3" else 2 * columns

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, columns = self.stored_shape
        return (*outer, columns, rows) if self.transposed else self.stored_shape

    def read(self) -> np.ndarray:
        codes, scale, shape = self.codes.read(), self.scale.read(), self.stored_shape
        if self.scale.dtype == "U8":
            scale = scale.view(DTYPES["F8_E8M0"])
        values = np.empty(shape, np.float32)
        for index in np.ndindex(shape[:-2]):  # An expert at a time, to bound the temporaries.
            own = codes[index]
            if self.codes.dtype != "F8_E4M3":
                own = FP4_VALUES[np.stack([own & 15, own.view(np.uint8) >> 4], -1)]
            scales = (
                scale[index].astype(np.float32).repeat(self.block[0], 0).repeat(self.block[1], 1)
            )
            values[index] = (
                own.reshape(shape[-2:]).astype(np.float32) * scales[: shape[-2], : shape[-1]]
            )
        return values.swapaxes(-1, -2) if self.transposed else values


Tensor = StoredTensor | QuantizedTensor


def fp8_block(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """Refuses a `quantization_config` that is neither block FP8 nor MXFP4."""
    if not (quantization := settings.get("quantization_config")):
        return 128, 128
    require_choice(
        "quantization_config.quant_method", quantization.get("quant_method"), ("fp8", "mxfp4")
    )
    block = quantization.get("weight_block_size", [128, 128])
    require(
        isinstance(block, list) and len(block) == 2,
        f"quantization_config.weight_block_size must be two sizes, got {block!r}",
    )
    return tuple(block)


def pair_with_scales(stored: dict[str, StoredTensor], block: tuple[int, ...]) -> dict[str, Tensor]:
    """Joins each quantised matrix with its scale. Any other scale is left to be found unused."""
    tensors: dict[str, Tensor] = dict(stored)
    for name, codes in stored.items():
        is_mxfp4 = name.endswith("_blocks") and codes.dtype == "U8"
        if not is_mxfp4 and codes.dtype not in ("F8_E4M3", "I8"):
            continue
        plain = name.removesuffix("_blocks")
        spellings = [f"{name}_scale_inv", name.removesuffix(".weight") + ".scale"]
        spellings = [f"{plain}_scales"] if is_mxfp4 else spellings
        scale = next((spelling for spelling in spellings if spelling in stored), "")
        require(
            scale and len(codes.shape) >= 2 + is_mxfp4,
            f"tensor {name} is quantised ({codes.dtype}), and {' or '.join(spellings)} is missing",
        )
        own_block = block if codes.dtype == "F8_E4M3" else FP4_BLOCK
        tensor = QuantizedTensor(codes, stored[scale], own_block, transposed=is_mxfp4)
        shape = tensor.stored_shape
        blocks, found = (*shape[:-2], *map(ceil_div, shape[-2:], own_block)), stored[scale].shape
        require(found == blocks, f"tensor {scale} has shape {found}, expected {blocks}")
        del tensors[name], tensors[scale]
        tensors[plain] = tensor
    return tensors
