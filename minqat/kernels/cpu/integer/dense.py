"""Kernels of the integer ops that sum products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE
from minqat.integer.ops.dense import embedding_table
from minqat.kernels.cpu.dense import table_layout
from minqat.kernels.cpu.integer.codes import launches_stored
from minqat.kernels.cpu.integer.requantize import (
    NARROW,
    group_requantizers,
    long_product,
    placed,
    read_requantizer,
    rounded,
)
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Codes,
    Ints,
    Items,
    Longs,
    Shorts,
    convert,
    load,
    splat,
    store,
)
from minqat.kernels.cpu.matmul import product_of
from minqat.kernels.cpu.program import Program
from minqat.kernels.primitives import LANES

_TABLE_ROWS = 256


@Kernel
def wide_product(
    a: Shorts, a_row: int, a_step: int, b: Longs, b_row: int, initial: Longs, initial_row: int, c: Longs, c_row: int,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """The matrix product for sums that could overflow int32. Distances in `a` count pairs, as in the other."""
    for row in range(rows):
        for i in range(0, columns, LANES):
            sums = load(initial, row * initial_row + i, columns - i)
            for k in range(2 * depth):
                sums += load(b, k * b_row + i, columns - i) * a[2 * row * a_row + k]
            store(c, row * c_row + i, sums, columns - i)


def packed_weight(centred: Array, wide: bool) -> tuple[int, Array]:
    """The product routine, and (..., outputs, inputs) as it reads them: transposed, with an even count of inputs."""
    even = np.pad(centred, [(0, 0)] * (centred.ndim - 1) + [(0, centred.shape[-1] % 2)])
    if wide:
        return wide_product.compiled().address, np.ascontiguousarray(even.swapaxes(-1, -2), np.int64)
    pairs = np.ascontiguousarray(even, np.int16).view(np.int32)
    return product_of(np.int32), np.ascontiguousarray(pairs.swapaxes(-1, -2))


def needs_int64(centred: Array, bound: Array) -> bool:
    return bool(bound.max() >= NARROW or centred.max() >= 2**15 or centred.min() <= -(2**15))


@Kernel
def _embedding(indices: Ints, table: Items, y: Items, edges: Ints, rows: int, columns: int, width: int) -> None:
    for row in range(rows):
        for column in range(columns):
            at = row * columns + column
            entry = edges[column] + indices[at]
            entry = entry if edges[column] <= entry < edges[column + 1] else 0
            for i in range(0, width, LANES):
                store(y, at * width + i, load(table, entry * width + i, width - i), width - i)


@launches_stored("int_embedding")
def embedding(
    program: Program, indices: Array, y: Array, *, grids: object, sizes: tuple[int, ...], **constants: Any
) -> None:
    def stored() -> Array:
        table = np.empty(constants["weight"].shape, y.dtype)
        for start in range(0, len(table), _TABLE_ROWS):  # a vocabulary is large, and the reference works in int64
            rows = {name: x[start : start + _TABLE_ROWS] for name, x in constants.items() if name != "out"}
            table[start : start + _TABLE_ROWS] = embedding_table(constants["out"], **rows)
        return table

    table = program.once(stored, y.dtype, *constants.values())
    program.add(_embedding, indices, table, y, *table_layout(indices, sizes), table.shape[1])


@Kernel
def _mix(
    requantizer_fields: Longs, a: Codes, a_zero: int, factors: Ints, b: Codes, b_zeros: Ints, y: Codes, rows: int,
    a_row: int, depth: int, width: int, is_narrow: int,
) -> None:  # fmt: skip
    """y[row] = a[row] @ b[row], where term k has a multiplier and a zero point of its own."""
    _, _, _, shift, zero_point, low, high = read_requantizer(requantizer_fields, 0)
    for row in range(rows):
        for i in range(0, width, LANES):
            sums = splat(0)
            for k in range(depth):
                right = convert(load(b, (row * depth + k) * width + i, width - i), np.int32) - b_zeros[k]
                if is_narrow:  # so that the product of two codes fits int32
                    sums += long_product(right * (a[row * a_row + k] - a_zero), factors[k])
                else:
                    sums += long_product(right, factors[k]) * (a[row * a_row + k] - a_zero)
            store(y, row * width + i, convert(placed(rounded(sums, shift) + zero_point, low, high), y), width - i)


def _launch_mix(
    program: Program, a: Array, a_zero: int, a_row: int, b: Array, y: Array,
    *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    (depth, width), is_narrow = b.shape[-2:], math.prod(grid.reach for grid in grids) < NARROW
    factors, zeros = (np.full(depth, each, np.int32) for each in (multiplier, grids[-1].zero_point))
    requantizer = group_requantizers(out, 1, np.array(1), shift)
    program.add(_mix, requantizer, a, a_zero, factors, b, zeros, y, y.size // width, a_row, depth, width, is_narrow)


@launches_stored("int_weighted_sum")
def weighted_sum(program: Program, weights: Array, values: Array, y: Array, **constants: Any) -> None:
    _launch_mix(program, weights, constants["grids"][0].zero_point[0], weights.shape[-1], values, y, **constants)


@launches_stored("int_sum")
def sum_over(program: Program, x: Array, y: Array, *, axis: int, **constants: Any) -> None:
    terms = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    _launch_mix(program, np.ones(x.shape[axis], CODE), 0, 0, terms, y, **constants)
