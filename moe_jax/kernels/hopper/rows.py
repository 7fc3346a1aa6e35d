"""Reading and adding to rows of global memory by index. Row -1 is zeros, and takes no adds.

Hopper's copy engine cannot gather, and Pallas has no vector indices there. So each thread
addresses the elements that it holds in its registers. The interpreter cannot run that, and
takes each function's plain form.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Float

from moe_jax._compat import is_pallas_interpreted, read_only_ref
from moe_jax.kernels.hopper.blocks import PER_ROW, TILE, along_rows, load_vector


def gather_rows(table: Any, rows: Any, first_column: Any, width: int) -> Float[Array, "rows width"]:
    """`table[rows, first_column:][:, :width]`, in a layout that suits a store to a tile."""
    if is_pallas_interpreted():
        strip = lax.dynamic_slice_in_dim(table[...], first_column, width, axis=1)
        return strip.at[rows[...]].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    shape = rows.shape[0], width
    layout = plgpu.Layout.SMEM_GMEM_COPY(shape, table.dtype, swizzle=128)

    @plgpu.inline_mgpu(
        arg_types=(read_only_ref(), layout, layout),
        return_type=plgpu.ShapeDtypeStruct(shape, table.dtype, layout=layout),
    )
    def load(_: Any, table: Any, rows: Any, columns: Any) -> Any:
        kind = ir.VectorType.get((rows.layout.vector_length,), table.type.element_type)
        zeros = vector.broadcast(kind, mgpu.c(0, table.type.element_type))
        registers = np.empty_like(rows.registers)
        for register, exists, address in _addresses(table, rows, columns):
            registers[register] = arith.select(
                exists, llvm.load(kind, address, alignment=16), zeros
            )
        return mgpu.FragmentedArray(_registers=registers, _layout=rows.layout, _is_signed=None)

    ids = along_rows(load_vector(rows, layout.reduce(1)), width, layout)
    return load(table, ids, _columns(shape, first_column, layout))


def add_rows(table: Any, rows: Any, first_column: Any, values: Float[Array, "rows width"]) -> None:
    """Atomic adds to a float32 table, in no fixed order."""
    width = values.shape[1]
    if is_pallas_interpreted():
        where = rows[...][:, None], first_column + jnp.arange(width)
        table[...] = table[...].at[where].add(values, mode="drop", wrap_negative_indices=False)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE, TILE, TILE))
    def add(_: Any, table: Any, rows: Any, columns: Any, values: Any) -> None:
        for register, exists, address in _addresses(table, rows, columns):
            pair = [vector.extract(values.registers[register], [], [i]) for i in range(2)]
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [exists, address, *pair],
                "@$0 red.global.add.v2.f32 [$1], {$2, $3};",
                "b,l,f,f",
                has_side_effects=True,
            )

    ids = along_rows(load_vector(rows, PER_ROW), width)
    add(table, ids, _columns(values.shape, first_column, TILE), values)


def _columns(shape: tuple[int, ...], first: Any, layout: Any) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout) + first


def _addresses(table: Any, rows: Any, columns: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each register holds adjacent columns of one row: whether that exists, and where they lie."""
    i64, element = ir.IntegerType.get_signless(64), table.type.element_type
    start = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(table))
    for register in np.ndindex(rows.registers.shape):
        row, column = (vector.extract(x.registers[register], [], [0]) for x in (rows, columns))
        zero = mgpu.c(0, row.type)
        exists = arith.cmpi(arith.CmpIPredicate.sge, row, zero)
        before = arith.muli(
            arith.extui(i64, arith.maxsi(row, zero)), mgpu.c(table.type.shape[1], i64)
        )
        offset = arith.addi(before, arith.extui(i64, column))
        yield register, exists, mgpu.utils.getelementptr(start, [offset], element)
