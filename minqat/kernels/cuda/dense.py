"""Kernels of the linear layers, the weighted sum and the embedding."""

from __future__ import annotations

import math

import numpy as np

from minqat.kernels.cuda.intrinsics import split
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Ints, Kernel
from minqat.kernels.cuda.matmul import Matrices, matmul
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.movement import copy_whole
from minqat.kernels.cuda.program import Program, ceil_divide, launches
from minqat.kernels.cuda.reduction import sum_middle
from minqat.kernels.cuda.threads import add_rows, my_row, position, team_sum
from minqat.kernels.formulas import NAN, ZERO
from minqat.kernels.primitives import fma
from minqat.ops.masks import MASK_TABLE


def _by_group(x: DeviceArray, groups: int) -> Matrices:
    """(..., groups, width) as a (rows, width) matrix for each group."""
    return Matrices(x, groups * x.shape[-1], 1, (0, x.shape[-1]))


def stacked(x: DeviceArray) -> Matrices:
    return Matrices(x, x.shape[-1], 1, (0, math.prod(x.shape[-2:])))


def _sizes(x: DeviceArray, weight: DeviceArray) -> tuple[int, int, int, int]:
    """(rows, groups, outputs, inputs)."""
    groups = math.prod(weight.shape[:-2])
    return math.prod(x.shape[:-1]) // groups, groups, weight.shape[-2], weight.shape[-1]


@launches("linear", "grouped_linear")
def linear(program: Program, x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None, y: DeviceArray) -> None:
    rows, groups, outputs, inputs = _sizes(x, weight)
    operands = _by_group(x, groups), stacked(weight).transposed, _by_group(y, groups)
    matmul(program, *operands, (rows, outputs, inputs), (1, groups), bias)


@launches("linear_backward_input")
def linear_backward_input(program: Program, g: DeviceArray, weight: DeviceArray, dx: DeviceArray) -> None:
    rows, groups, outputs, inputs = _sizes(g, weight)
    matmul(program, _by_group(g, groups), stacked(weight), _by_group(dx, groups), (rows, inputs, outputs), (1, groups))


@launches("linear_backward_weight")
def linear_backward_weight(program: Program, g: DeviceArray, x: DeviceArray, dw: DeviceArray, *, grouped: bool) -> None:
    rows, groups, outputs, inputs = _sizes(x, dw)
    operands = _by_group(g, groups).transposed, _by_group(x, groups), stacked(dw)
    matmul(program, *operands, (outputs, inputs, rows), (1, groups))


@launches("matmul")
def stacked_matmul(program: Program, a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
    sizes = c.shape[-2], c.shape[-1], a.shape[-1]
    matmul(program, stacked(a), stacked(b), stacked(c), sizes, (1, math.prod(c.shape[:-2])))


@Kernel
def _weighted_sum(
    block: int, weights: Floats, values: Floats, y: FloatsOut, rows: int, groups: int, width: int
) -> None:
    row, column = split(position(block), width)
    if row < rows:
        mixed = ZERO
        for at in range(row * groups, (row + 1) * groups):
            mixed = fma(weights[at], values[at * width + column], mixed)
        y[row * width + column] = mixed


@Kernel
def _weighted_sum_backward(
    block: int, g: Floats, weights: Floats, values: Floats, d_weights: FloatsOut, d_values: FloatsOut,
    groups: int, rows: int, width: int, team: int,
) -> None:  # fmt: skip
    row, columns, leads = my_row(block, rows, width, team)
    start, weight, products = split(row, groups)[0] * width, weights[row], ZERO
    for column in columns:
        arriving = g[start + column]
        products = fma(arriving, values[row * width + column], products)
        d_values[row * width + column] = arriving * weight
    products = team_sum(products, team)
    if leads:
        d_weights[row] = products


@launches("weighted_sum")
def weighted_sum(program: Program, weights: DeviceArray, values: DeviceArray, y: DeviceArray) -> None:
    program.spread(_weighted_sum, y.size, weights, values, y, math.prod(y.shape[:-1]), *values.shape[-2:])


@launches("weighted_sum_backward")
def weighted_sum_backward(program: Program, g: DeviceArray, weights: DeviceArray, *buffers: DeviceArray) -> None:
    add_rows(program, _weighted_sum_backward, weights.size, g.shape[-1], g, weights, *buffers, weights.shape[-1])


@Kernel
def _embedding(
    block: int, indices: Ints, table: Floats, y: FloatsOut, edges: Ints, count: int, columns: int, width: int
) -> None:
    at, i = split(position(block), width)
    if at < count:
        column = split(at, columns)[1]
        entry = edges[column] + indices[at]
        y[at * width + i] = table[entry * width + i] if edges[column] <= entry < edges[column + 1] else NAN


@Kernel
def _embedding_backward(
    block: int, g: Floats, indices: Ints, tables: FloatsOut, edges: Ints,
    rows: int, columns: int, width: int, chunk: int, shares: int,
) -> None:  # fmt: skip
    """Each chunk of rows adds into a table of its own, whose entries are dealt to `shares` threads.

    So no two threads touch one sum, and its order is fixed, as it would not be with atomics.
    """
    rest, i = split(position(block), width)
    rest, column = split(rest, columns)
    number, share = split(rest, shares)
    first, stop, table = edges[column], edges[column + 1], number * edges[columns]
    for row in range(number * chunk, min(rows, (number + 1) * chunk)):
        entry = first + indices[row * columns + column]
        if first <= entry < stop and entry & (shares - 1) == share:
            tables[(table + entry) * width + i] += g[(row * columns + column) * width + i]


def table_edges(program: Program, sizes: tuple[int, ...]) -> DeviceArray:
    return program.constant(np.cumsum((0, *sizes), dtype=np.int32))


@launches("embedding")
def embedding(
    program: Program, indices: DeviceArray, table: DeviceArray, y: DeviceArray, *, sizes: tuple[int, ...]
) -> None:
    edges = table_edges(program, sizes)
    program.spread(_embedding, y.size, indices, table, y, edges, indices.size, len(sizes), table.shape[1])


launches("mask")(lambda program, flags, y: embedding(program, flags, program.constant(MASK_TABLE), y, sizes=(2,)))


@launches("embedding_backward")
def embedding_backward(
    program: Program, g: DeviceArray, indices: DeviceArray, table: DeviceArray, *, sizes: tuple[int, ...]
) -> None:
    rows, columns, width = indices.size // len(sizes), len(sizes), table.shape[1]
    chunks = max(1, min(rows // 16, (4 << 20) // table.size))
    chunk = ceil_divide(rows, chunks)
    shares = 1 << min(chunk // 32, max(sizes), 255).bit_length()
    tables = table if chunks == 1 else program.scratch(chunks * table.size)
    copy_whole(program, None, tables)
    arguments = g, indices, tables, table_edges(program, sizes), rows, columns, width, chunk, shares
    program.spread(_embedding_backward, chunks * shares * columns * width, *arguments)
    if chunks > 1:
        sum_middle(program, tables, table, (1, chunks, table.size))
