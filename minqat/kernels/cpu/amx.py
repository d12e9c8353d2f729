"""Intel's AMX: eight tile registers of 16 rows by 64 bytes, and one instruction that multiplies two of them."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minqat.kernels.cpu.instructions import FEATURES
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Bytes, Longs, offset
from minqat.kernels.primitives import LANES, call_llvm, inline

ROWS, DEPTH = 16, 64
_I8, _I64 = ir.IntType(8), ir.IntType(64)
# Palette 1; then, for each of the eight tiles, its bytes in a row as uint16, and its rows.
_SHAPES = np.array([1] + [0] * 15 + [DEPTH, 0] * 8 + [0] * 16 + [ROWS] * 8 + [0] * 8, np.uint8)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def is_granted() -> bool:
    """Linux wants a process to ask before it uses the tiles, and may refuse."""
    if "+amx-int8" not in FEATURES or sys.platform != "linux":
        return False
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0


def _emit(builder: Any, name: str, *operands: Any) -> None:
    values = [_I8(each) if isinstance(each, int) else each for each in operands]  # a plain number names a tile
    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


@intrinsic
def _configure(_: Any) -> Any:
    """For this thread, in which another library may have set other shapes."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        shapes = context.insert_const_bytes(builder.module, _SHAPES.tobytes())
        _emit(builder, "ldtilecfg", builder.bitcast(shapes, cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic(prefer_literal=True)
def _tiles(_: Any, vectors: Any, upper: Any, lower: Any, operands: Any) -> Any:
    """Two runs of rows, each as (its first row of a, the distance between rows, its first row of c).

    Tiles 0 to 3 hold the sums, 4 and 5 a step of each run, and 6 and 7 a step of each vector of columns.
    """
    columns = range(vectors.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        *runs, (steps, depth, b, initial) = (cgutils.unpack_tuple(builder, each) for each in values[1:])
        pitch = _I64(4 * LANES * len(columns))  # of a row of sums, and of a row of quads in b

        def vector_of(start: Any, column: int) -> Any:
            return builder.gep(start, [_I64(4 * LANES * column)])

        for run in range(2):
            for column in columns:
                _emit(builder, "tileloadd64", 2 * run + column, vector_of(initial, column), _I64(0))
        with cgutils.for_range(builder, depth) as loop:
            step = builder.load(builder.gep(steps, [loop.index]))
            weights = builder.gep(b, [builder.mul(builder.mul(loop.index, pitch), _I64(DEPTH // 4))])
            for run, (a, distance, _) in enumerate(runs):
                _emit(builder, "tileloadd64", 4 + run, builder.gep(a, [step]), distance)
                for column in columns:
                    if not run:
                        _emit(builder, "tileloadd64", 6 + column, vector_of(weights, column), pitch)
                    _emit(builder, "tdpbusd", 2 * run + column, 4 + run, 6 + column)
        for run, (_, _, c) in enumerate(runs):
            for column in columns:
                _emit(builder, "tilestored64", 2 * run + column, vector_of(c, column), pitch)
        return context.get_dummy_value()

    return types.void(vectors, upper, lower, operands), generate


@inline
def _even_run(rows: Longs, start: int, count: int) -> tuple[int, int]:
    """Where the evenly spaced rows from `start` stop, if before a tile is full, and their spacing."""
    distance, stop = rows[start + 1] - rows[start] if start + 1 < count else 0, start + 1
    while stop < min(count, start + ROWS) and rows[stop] - rows[stop - 1] == distance:
        stop += 1
    return stop, distance


@functools.cache
def define_product(vectors: int) -> Kernel:
    """A kernel like those of `indexed`, whose steps are DEPTH bytes long.

    A tile always has ROWS rows. Past the end of a short run it reads on, and writes sums that the next run replaces.
    """

    @Kernel
    def amx_product(
        a: Bytes, rows: Longs, count: int, steps: Longs, depth: int, b: Bytes, initial: Bytes, c: Bytes
    ) -> None:
        _configure()
        row, pitch = 0, 4 * LANES * vectors
        while row < count:
            stop, distance = _even_run(rows, row, count)
            upper = lower = offset(a, rows[row]), distance, offset(c, row * pitch)
            if (row := stop) < count:
                stop, distance = _even_run(rows, row, count)
                lower = offset(a, rows[row]), distance, offset(c, row * pitch)
            _tiles(vectors, upper, lower, (steps, depth, b, initial))
            row = stop

    return amx_product
