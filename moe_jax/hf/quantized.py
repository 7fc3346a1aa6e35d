"""Quantised matrices: codes times a scale per block, which are read as float32."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from moe_jax.errors import InputError, require, require_choice
from moe_jax.hf.families.common import Settings
from moe_jax.hf.tensors import DTYPES, StoredTensor
from moe_jax.kernels.common import ceil_div

FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
FP4_BLOCK = 1, 32
NGRAM_TABLE = "engram.embed.weight"
"""Each of its rows has scales of its own, whatever the config says of other matrices."""
UNNEEDED = re.compile(r"\.(input_scale|[kv]_scale|kv_scale|(input|weight)_zero_point)$")
"""How a server would quantise activations and its cache, and a symmetric scheme's zeros."""

Block = tuple[int | None, int | None]
"""The rows and columns that share a scale. None is all of them."""


class QuantizedTensor(NamedTuple):
    codes: StoredTensor
    scale: StoredTensor
    decode: Callable[[np.ndarray], np.ndarray]
    stored_shape: tuple[int, ...]
    """Of the decoded values."""
    block: tuple[int, ...]
    transposed: bool = False
    """gpt-oss's MXFP4 is [out, in/32, 16], and the matrix that it stands for is [in, out]."""

    @property
    def dtype(self) -> None:
        """It cannot be written back as it was stored."""

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, rows, columns = self.stored_shape
        return (*outer, columns, rows) if self.transposed else self.stored_shape

    def rows(self, start: int, stop: int) -> "QuantizedTensor":
        """Of a matrix in which each row has scales of its own."""
        codes, scale = self.codes.rows(start, stop), self.scale.rows(start, stop)
        shape = codes.shape[0], self.stored_shape[1]
        return self._replace(codes=codes, scale=scale, stored_shape=shape)

    def read(self) -> np.ndarray:
        codes, scale, (*outer, rows, columns) = (
            self.codes.read(),
            self.scale.read(),
            self.stored_shape,
        )
        if self.scale.dtype == "U8":
            scale = scale.view(DTYPES["F8_E8M0"])
        scale = scale.reshape(*outer, ceil_div(rows, self.block[0]), -1).astype(np.float32)
        values = np.empty(self.stored_shape, np.float32)
        for index in np.ndindex(*outer):  # An expert at a time, to bound the temporaries.
            scales = scale[index].repeat(self.block[0], 0).repeat(self.block[1], 1)
            decoded = self.decode(codes[index]).reshape(rows, -1)[:, :columns]
            values[index] = decoded.astype(np.float32) * scales[:rows, :columns]
        return values.swapaxes(-1, -2) if self.transposed else values


Tensor = StoredTensor | QuantizedTensor


def scale_blocks(settings: Settings) -> list[Block]:
    """The blocks that `quantization_config` allows. Refuses a scheme that is not read."""
    quantization = settings.get("quantization_config") or {"quant_method": "fp8"}
    method = quantization.get("quant_method")
    require_choice(
        "quantization_config.quant_method", method, ("fp8", "mxfp4", "compressed-tensors")
    )
    blocks: list[Any] = [(128, 128), (None, None)]
    if method == "compressed-tensors":
        blocks = _compressed_blocks(quantization)
    elif block := quantization.get("weight_block_size"):
        blocks = [block]
    for block in blocks:
        require(
            len(block) == 2 and all(n is None or (type(n) is int and n > 0) for n in block),
            f"quantization_config: a block must be two sizes, got {block!r}",
        )
    return blocks


def _compressed_blocks(quantization: Settings) -> list[Block]:
    formats = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"
    require_choice("quantization_config.format", quantization.get("format"), formats)
    require(
        not quantization.get("transform_config"),
        "quantization_config.transform_config is not supported",
    )
    blocks = []
    for name, group in quantization["config_groups"].items():
        if weights := group.get("weights"):
            key = f"quantization_config.config_groups.{name}.weights"
            of_strategy = {
                "tensor": (None, None),
                "channel": (1, None),
                "group": (1, weights.get("group_size")),
                "block": weights.get("block_structure"),
            }
            require_choice(f"{key}.strategy", weights.get("strategy"), of_strategy)
            require_choice(f"{key}.num_bits", weights.get("num_bits", 8), (4, 8))
            require_choice(f"{key}.symmetric", weights.get("symmetric", True), (True,))
            blocks.append(of_strategy[weights["strategy"]])
    return blocks


def pair_with_scales(stored: Mapping[str, StoredTensor], blocks: list[Block]) -> dict[str, Tensor]:
    """Joins each quantised matrix with its scale. Any other scale is left to be found unused."""
    tensors: dict[str, Tensor] = {
        name: x for name, x in stored.items() if not UNNEEDED.search(name)
    }

    def take(name: str, *spellings: str) -> str:
        found = next((spelling for spelling in spellings if spelling in tensors), "")
        what = f"tensor {name} is quantised ({stored[name].dtype})"
        require(found, f"{what}, and {' or '.join(spellings)} is missing")
        del tensors[found]
        return found

    for name, codes in stored.items():
        is_mxfp4 = name.endswith("_blocks") and codes.dtype == "U8"
        is_packed = name.endswith("_packed") and codes.dtype == "I32"
        if name not in tensors or not (is_mxfp4 or is_packed or codes.dtype in ("F8_E4M3", "I8")):
            continue
        require(len(codes.shape) >= 2 + is_mxfp4, f"tensor {name} is quantised, and is no matrix")
        plain = name.removesuffix("_blocks").removesuffix("_packed")
        spellings = f"{plain}_scale_inv", f"{plain}_scale", plain.removesuffix(".weight") + ".scale"
        scale = take(name, f"{plain}_scales") if is_mxfp4 else take(name, *spellings)
        *outer, columns = codes.shape
        decode: Any = np.asarray
        if is_packed:
            columns = int(stored[take(name, f"{plain}_shape")].read().flat[-1])
            decode = {ceil_div(columns, 4): _int8, ceil_div(columns, 8): _int4}.get(codes.shape[-1])
            require(decode, f"tensor {name} does not pack {columns} columns in 4 or 8 bits each")
        elif is_mxfp4 or (codes.dtype == "I8" and scale != f"{plain}_scale"):
            decode, columns = _fp4, 2 * columns * (outer.pop() if is_mxfp4 else 1)
        shape = *outer, columns
        is_by_row = decode is _fp4 or plain.endswith(NGRAM_TABLE)
        block = _block_of(scale, stored[scale], shape, [FP4_BLOCK] if is_by_row else blocks)
        del tensors[name]
        tensors[plain] = QuantizedTensor(codes, stored[scale], decode, shape, block, is_mxfp4)
    return tensors


def _block_of(
    name: str, scale: StoredTensor, shape: tuple[int, ...], blocks: list[Block]
) -> tuple[int, ...]:
    """The first of `blocks` that cuts a matrix of `shape` into as many parts as it has scales."""
    expected = []
    for block in blocks:
        sizes = tuple(min(n or whole, whole) for n, whole in zip(block, shape[-2:], strict=True))
        expected.append(counts := (*shape[:-2], *map(ceil_div, shape[-2:], sizes)))
        if scale.shape == counts or math.prod(scale.shape) == math.prod(counts) == 1:
            return sizes
    raise InputError(
        f"tensor {name} has shape {scale.shape}, expected {' or '.join(map(str, expected))}"
    )


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """Two to a byte, the low one first."""
    octets = codes.view(np.uint8)
    return np.stack([octets & 15, octets >> 4], -1)


def _fp4(codes: np.ndarray) -> np.ndarray:
    return FP4_VALUES[_nibbles(codes)]


def _int4(codes: np.ndarray) -> np.ndarray:
    return _nibbles(codes).astype(np.int8) - 8


def _int8(codes: np.ndarray) -> np.ndarray:
    return codes.view(np.uint8).astype(np.int16) - 128
