"""Inner loops that are unrolled into LLVM instructions, so that their values stay in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minqat.kernels.cpu.instructions import AVX512, add_floats, add_pairs, lanes_of, prefetch
from minqat.kernels.cpu.lanes import emit_load, emit_mask, emit_store
from minqat.kernels.primitives import LANES, spread

# The tile that suits the registers: 32 of a whole vector each, or 16 to 32 smaller ones.
TILE_ROWS, TILE_VECTORS = (8, 2) if AVX512 else (6, 1)
SQUARE = 8
_I64 = ir.IntType(64)


def define_tile(rows: int, vectors: int, ragged: bool = False, partial: bool = False, looks_ahead: bool = False) -> Any:
    """An intrinsic that sets one tile of c = initial + a @ b, given the tile's first row and column.

    It serves float32, and int32 words that each hold two int16, whose two products are added to an int32 sum.
    A `ragged` tile may pass the last row, which it then repeats. A `partial` one, of one vector, the last column.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        operands, row, column = cgutils.unpack_tuple(builder, values[0]), *values[1:]
        a, a_row, a_step, b, b_row, initial, initial_row, c, c_row, height, width, depth = operands
        mask = emit_mask(builder, builder.sub(width, column)) if partial else None
        last = builder.sub(height, _I64(1))
        numbers = [builder.add(row, _I64(r)) for r in range(rows)]
        if ragged:
            numbers = [builder.select(builder.icmp_signed("<", number, last), number, last) for number in numbers]
        columns = [builder.add(column, _I64(v * LANES)) for v in range(vectors)]
        vector = ir.VectorType(c.type.pointee, LANES)
        multiply_add = add_floats if isinstance(vector.element, ir.FloatType) else add_pairs
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in columns] for _ in numbers]

        def places(stride: Any) -> list[tuple[Any, Any]]:
            starts = [builder.mul(number, stride) for number in numbers]
            return [(s, builder.add(at, j)) for at, slots in zip(starts, sums) for j, s in zip(columns, slots)]

        with builder.if_then(cgutils.is_not_null(builder, initial)):
            for slot, at in places(initial_row):
                builder.store(emit_load(builder, initial, at, mask), slot)
        for _, at in places(c_row):  # the results' memory arrives while they are computed
            prefetch(builder, c, at)
        strips = [builder.gep(a, [builder.mul(number, a_row)]) for number in numbers]
        with cgutils.for_range(builder, depth) as loop:
            panel = builder.gep(b, [builder.mul(loop.index, b_row)])
            right = [emit_load(builder, panel, j, mask) for j in columns]
            for j in columns if looks_ahead else ():
                prefetch(builder, panel, builder.add(j, _I64(vectors * LANES)))
            for strip, slots in zip(strips, sums):
                left = spread(builder, builder.load(builder.gep(strip, [builder.mul(loop.index, a_step)]), align=1))
                for factor, slot in zip(right, slots):
                    builder.store(multiply_add(builder, left, factor, builder.load(slot)), slot)
        for slot, at in places(c_row):
            emit_store(builder, c, at, builder.load(slot), mask)
        return context.get_dummy_value()

    return intrinsic(lambda _, operands, row, column: (types.void(operands, types.int64, types.int64), generate))


@intrinsic
def transpose_square(_: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    """Of SQUARE rows and columns, in registers: interleaving the top half with the bottom, three times over."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def addresses(start: Any, stride: Any) -> list[Any]:
            vector = ir.VectorType(start.type.pointee, SQUARE).as_pointer()
            return [builder.bitcast(builder.gep(start, [builder.mul(stride, _I64(i))]), vector) for i in range(SQUARE)]

        rows, half = [builder.load(address, align=1) for address in addresses(*values[:2])], SQUARE // 2
        picks = [[start + i // 2 + SQUARE * (i % 2) for i in range(SQUARE)] for start in (0, half)]
        for _ in range(SQUARE.bit_length() - 1):
            rows = [lanes_of(builder, *pair, pick) for pair in zip(rows[:half], rows[half:]) for pick in picks]
        for row, address in zip(rows, addresses(*values[2:])):
            builder.store(row, address, align=1)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), generate
