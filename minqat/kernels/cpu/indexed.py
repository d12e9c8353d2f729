"""The product behind every convolution. It finds its left operand through two tables, so no patch is ever stored:

    c[r, :] = initial + the sum over k of a[rows[r] + steps[k]] * b[k, :]

`rows` holds where each window starts and `steps` where each tap lies within one, in bytes. An item of `a` or `b` is a
float or a word: see `instructions`. A row of `b` or of `c` is a whole number of vectors, and they have no gaps. In a
*depthwise* product each column reads the item of `a` after its neighbour's, where otherwise all read the same one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minqat.kernels.cpu.instructions import AVX2, AVX512, VNNI, add_floats, add_pairs, add_quads, prefetch
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Bytes, Longs, offset
from minqat.kernels.primitives import LANES, spread

# Short pairs have weights of one byte, which are widened as they are loaded.
Kind: TypeAlias = Literal["floats", "quads", "pairs", "short_pairs"]
PANEL_VECTORS = 2 if AVX512 else 1
# Large weights are of these kinds, and come from far. The first tiles of a panel each fetch a share of the next one,
# which follows it in memory.
_STEP_BYTES, _FETCHERS = {"quads": 4 * LANES, "short_pairs": 2 * LANES}, 4
_I64 = ir.IntType(64)


@intrinsic(prefer_literal=True)
def _tile(_: Any, form: Any, height: Any, operands: Any) -> Any:
    """`height` rows of the product, with all their sums in registers."""
    kind, vectors, depthwise, adds = form.literal_value.split()
    multiply_add = {"floats": add_floats, "quads": add_quads}.get(kind, add_pairs)
    vector = ir.VectorType(ir.FloatType() if kind == "floats" else ir.IntType(32), LANES)
    columns = range(int(vectors))

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        a, rows, steps, depth, b, initial, c, ahead = cgutils.unpack_tuple(builder, values[2])

        def item(start: Any, of_type: Any, index: Any) -> Any:
            return builder.gep(builder.bitcast(start, of_type.as_pointer()), [index])

        def weights(index: Any) -> Any:
            if kind != "short_pairs":
                return builder.load(item(b, vector, index), align=1)
            narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16))
            return builder.bitcast(builder.sext(builder.load(item(b, narrow, index), align=1), wide), vector)

        def left(start: Any, column: int) -> Any:
            if depthwise == "True":
                return builder.load(item(start, vector, _I64(column)), align=1)
            return spread(builder, builder.load(item(start, vector.element, _I64(0)), align=1))

        starts = [builder.gep(a, [builder.load(item(rows, _I64, _I64(r)))]) for r in range(height.literal_value)]
        sums = [[cgutils.alloca_once(builder, vector) for _ in columns] for _ in starts]
        for index, slot in enumerate(slot for slots in sums for slot in slots):
            first = (
                item(c, vector, _I64(index)) if adds == "True" else item(initial, vector, _I64(index % len(columns)))
            )
            builder.store(builder.load(first, align=1), slot)
        with cgutils.for_range(builder, depth) as loop:
            step, at = builder.load(item(steps, _I64, loop.index)), builder.mul(loop.index, _I64(len(columns)))
            right = [weights(builder.add(at, _I64(column))) for column in columns]
            if kind in _STEP_BYTES:
                prefetch(builder, ahead, builder.mul(at, _I64(_STEP_BYTES[kind] // _FETCHERS)), locality=2)
            for start, slots in zip(starts, sums):
                for column, slot in enumerate(slots):
                    factor = left(builder.gep(start, [step]), column)
                    builder.store(multiply_add(builder, factor, right[column], builder.load(slot)), slot)
        for index, slot in enumerate(slot for slots in sums for slot in slots):
            builder.store(builder.load(slot), item(c, vector, _I64(index)), align=1)
        return context.get_dummy_value()

    return types.void(form, height, operands), generate


def tile_rows(kind: Kind) -> int:
    """As many as leave registers for the operands."""
    return 8 if AVX512 else 4 if kind == "quads" and AVX2 and not VNNI else 6


@functools.cache
def define_product(kind: Kind, vectors: int, depthwise: bool, adds: bool = False) -> Kernel:
    """If it `adds`, the sums start from `c`, and there is no `initial`."""
    form, tall, step_bytes = f"{kind} {vectors} {depthwise} {adds}", tile_rows(kind), _STEP_BYTES.get(kind, 0) * vectors

    @Kernel
    def product(
        a: Bytes, rows: Longs, count: int, steps: Longs, depth: int, b: Bytes, initial: Bytes, c: Bytes
    ) -> None:
        row, tiles, share = 0, 0, depth * step_bytes // _FETCHERS
        while row < count:
            ahead, tiles = offset(b, share * (_FETCHERS + min(tiles, _FETCHERS - 1))), tiles + 1
            operands = a, offset(rows, row), steps, depth, b, initial, offset(c, 4 * LANES * vectors * row), ahead
            if count - row >= tall and count - row != tall + 2:  # two fours beat a six and a two
                _tile(form, tall, operands)
                row += tall
            elif count - row >= 4:
                _tile(form, 4, operands)
                row += 4
            else:
                _tile(form, 1, operands)
                row += 1

    return product
