"""The matrix product that the dense, recurrent and attention kernels share."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Items, Routine, invoke, offset
from minqat.kernels.cpu.tiles import SQUARE, TILE_ROWS, TILE_VECTORS, define_tile, transpose_square
from minqat.kernels.primitives import LANES, inline

Rows = tuple[Items, int]  # a matrix with contiguous rows: its start, and the distance between rows
Strided = tuple[Items, int, int]  # any matrix: its start, and the distances between rows and columns

_WIDE = TILE_VECTORS * LANES
_full, _four_rows = define_tile(TILE_ROWS, TILE_VECTORS, looks_ahead=True), define_tile(4, TILE_VECTORS, ragged=True)
_one_row, _one_long_row = define_tile(1, TILE_VECTORS), define_tile(1, 4 * TILE_VECTORS)
_two_rows = define_tile(2, 2 * TILE_VECTORS)
_narrow, _last_columns = define_tile(6, 1, ragged=True), define_tile(6, 1, ragged=True, partial=True)


@Kernel
def _product(
    a: Items, a_row: int, a_step: int, b: Items, b_row: int, initial: Items, initial_row: int, c: Items, c_row: int,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    operands = a, a_row, a_step, b, b_row, initial, initial_row, c, c_row, rows, columns, depth
    whole, tall = columns - columns % _WIDE, rows - rows % TILE_ROWS
    tall -= 6 * (TILE_ROWS == 6 and rows - tall == 2 and tall > 0)  # two full fours beat a six and a two
    long = columns - columns % (4 * _WIDE) if rows == 1 else 0
    for column in range(0, long, 4 * _WIDE):
        _one_long_row(operands, 0, column)
    if rows == 2:  # as in a recurrent layer's micro-batch
        long = columns - columns % (2 * _WIDE)
        for column in range(0, long, 2 * _WIDE):
            _two_rows(operands, 0, column)
    for column in range(long, whole, _WIDE):  # columns outermost, so that a panel of b stays in cache
        for row in range(0, tall, TILE_ROWS):
            _full(operands, row, column)
        for row in range(tall, rows, 4):
            if row + 1 == rows:
                _one_row(operands, row, column)
            else:
                _four_rows(operands, row, column)
    for column in range(whole, columns, LANES):
        for row in range(0, rows, 6):
            if columns - column >= LANES:
                _narrow(operands, row, column)
            else:
                _last_columns(operands, row, column)


def product_of(dtype: DTypeLike = np.float32) -> int:
    """The routine that `matmul` needs: for float32, or for int32 words that hold pairs of int16."""
    return _product.compiled(np.dtype(dtype)).address


@inline
def matmul(product: Routine, a: Strided, b: Rows, initial: Rows, c: Rows, rows: int, columns: int, depth: int) -> None:
    """c = initial + a @ b. `initial` may be absent, or `c` itself, or a bias with no distance between rows."""
    invoke(product, (a[0], a[1], a[2], b[0], b[1], initial[0], initial[1], c[0], c[1], rows, columns, depth))


@inline
def transpose(source: Rows, target: Floats, rows: int, columns: int) -> None:
    whole_rows, whole_columns = rows - rows % SQUARE, columns - columns % SQUARE
    for row in range(0, whole_rows, SQUARE):
        for column in range(0, whole_columns, SQUARE):
            transpose_square(
                offset(source[0], row * source[1] + column), source[1], offset(target, column * rows + row), rows
            )
    for row in range(0 if whole_columns < columns else whole_rows, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[column * rows + row] = source[0][row * source[1] + column]
