"""Kernels of the linear layers, the weighted sum and the embedding."""

from __future__ import annotations

import math

import numpy as np

from minqat.core.op import Array, Shape
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Ints, Routine, absent, load, offset, present, splat, store, total
from minqat.kernels.cpu.matmul import matmul, product_of, transpose
from minqat.kernels.cpu.pieces import Then, in_pieces, piece_of
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import NAN, ZERO
from minqat.kernels.primitives import LANES, fma
from minqat.ops.masks import MASK_TABLE

_BLOCK = 48  # rows that every group works through before the next rows, while they are in cache
_PANEL, _LARGE_WEIGHT = 32, 2**16


@Kernel
def transpose_each(source: Floats, target: Floats, count: int, rows: int, columns: int) -> None:
    for start in range(0, count * rows * columns, rows * columns):
        transpose((offset(source, start), columns), offset(target, start), rows, columns)


def panel_width(weight: Shape) -> int:
    """How many outputs lie side by side in a packed weight. A large one's long rows would fight over the cache."""
    return _PANEL if weight[-2] % _PANEL == 0 and math.prod(weight[-2:]) >= _LARGE_WEIGHT else weight[-2]


@Kernel
def apply_weight(
    product: Routine, x: Floats, w: Floats, bias: Floats, y: Floats, rows: int, groups: int, depth: int, width: int,
    panel: int,
) -> None:  # fmt: skip
    """y = x @ w + bias for each group, with w as (groups, width / panel, depth, panel)."""
    for row in range(0, rows, _BLOCK):
        for group in range(groups):
            at, count = row * groups + group, min(_BLOCK, rows - row)
            for column in range(group * width, (group + 1) * width, panel):
                a, b = (offset(x, at * depth), groups * depth, 1), (offset(w, column * depth), panel)
                initial, c = offset(bias, column) if present(bias) else bias, offset(y, row * groups * width + column)
                matmul(product, a, b, (initial, 0), (c, groups * width), count, panel, depth)


@Kernel
def weight_gradient(
    product: Routine, g: Floats, x: Floats, dw: Floats, rows: int, groups: int, outputs: int, inputs: int, adds: int
) -> None:
    """If it `adds`, it goes on from what `dw` holds."""
    for row in range(0, max(rows, 1), _BLOCK):
        for group in range(groups):
            at, c = row * groups + group, (offset(dw, group * outputs * inputs), inputs)
            a, b = (offset(g, at * outputs), 1, groups * outputs), (offset(x, at * inputs), groups * inputs)
            matmul(product, a, b, c if row or adds else (absent(dw), 0), c, outputs, inputs, min(_BLOCK, rows - row))


def _sizes(x: Array, weight: Array) -> tuple[int, int]:
    """(rows, groups)."""
    groups = math.prod(weight.shape[:-2])
    return math.prod(x.shape[:-1]) // groups, groups


@launches("linear", "grouped_linear")
def linear(program: Program, x: Array, weight: Array, bias: Array | None, y: Array, then: Then | None = None) -> None:
    groups, (outputs, inputs) = _sizes(x, weight)[1], weight.shape[-2:]
    packed, panel = program.scratch(weight.size), panel_width(weight.shape)
    program.add(transpose_each, weight, packed, groups * outputs // panel, panel, inputs)

    def run(x: Array, y: Array) -> None:
        program.add(apply_weight, product_of(), x, packed, bias, y, *_sizes(x, weight), inputs, outputs, panel)

    in_pieces(run, x, y, piece_of(y, then), then)


@launches("linear_backward_input")
def linear_backward_input(program: Program, g: Array, weight: Array, dx: Array, then: Then | None = None) -> None:
    def run(g: Array, dx: Array) -> None:
        sizes = *_sizes(g, weight), *weight.shape[-2:], dx.shape[-1]
        program.add(apply_weight, product_of(), g, weight, None, dx, *sizes)

    in_pieces(run, g, dx, piece_of(dx, then), then)


@launches("linear_backward_weight")
def linear_backward_weight(program: Program, g: Array, x: Array, dw: Array, *, grouped: bool) -> None:
    sizes, (outputs, inputs) = _sizes(x, dw), dw.shape[-2:]
    if inputs == 1:  # one column lies in memory as one row does, and a row fills the vectors
        g, x, outputs, inputs = x, g, inputs, outputs
    program.add(weight_gradient, product_of(), g, x, dw, *sizes, outputs, inputs, False)


@Kernel
def _stacked(
    product: Routine, a: Floats, b: Floats, c: Floats, count: int, rows: int, columns: int, depth: int
) -> None:
    for i in range(count):
        left, right = (offset(a, i * rows * depth), depth, 1), (offset(b, i * depth * columns), columns)
        matmul(product, left, right, (absent(c), 0), (offset(c, i * rows * columns), columns), rows, columns, depth)


@launches("matmul")
def stacked_matmul(program: Program, a: Array, b: Array, c: Array) -> None:
    program.add(_stacked, product_of(), a, b, c, math.prod(c.shape[:-2]), *c.shape[-2:], a.shape[-1])


@Kernel
def _weighted_sum(weights: Floats, values: Floats, y: Floats, rows: int, groups: int, width: int) -> None:
    for row in range(rows):
        for i in range(0, width, LANES):
            mixed = splat(ZERO)
            for at in range(row * groups, (row + 1) * groups):
                mixed = fma(weights[at], load(values, at * width + i, width - i), mixed)
            store(y, row * width + i, mixed, width - i)


@Kernel
def _weighted_sum_backward(
    g: Floats, weights: Floats, values: Floats, d_weights: Floats, d_values: Floats, rows: int, groups: int, width: int
) -> None:
    for row in range(rows):
        for at in range(row * groups, (row + 1) * groups):
            products = splat(ZERO)
            for i in range(0, width, LANES):
                arriving = load(g, row * width + i, width - i)
                products = fma(arriving, load(values, at * width + i, width - i), products)
                store(d_values, at * width + i, arriving * weights[at], width - i)
            d_weights[at] = total(products)


@launches("weighted_sum")
def weighted_sum(program: Program, weights: Array, values: Array, y: Array) -> None:
    program.add(_weighted_sum, weights, values, y, math.prod(values.shape[:-2]), *values.shape[-2:])


@launches("weighted_sum_backward")
def weighted_sum_backward(program: Program, g: Array, weights: Array, values: Array, *outputs: Array) -> None:
    program.add(_weighted_sum_backward, g, weights, values, *outputs, math.prod(values.shape[:-2]), *values.shape[-2:])


@Kernel
def _embedding(indices: Ints, table: Floats, y: Floats, edges: Ints, rows: int, columns: int, width: int) -> None:
    for row in range(rows):
        for column in range(columns):
            at = row * columns + column
            entry = edges[column] + indices[at]
            valid = edges[column] <= entry < edges[column + 1]
            for i in range(0, width, LANES):
                store(y, at * width + i, load(table, entry * width + i, width - i) if valid else splat(NAN), width - i)


@Kernel
def _embedding_backward(
    g: Floats, indices: Ints, table: Floats, edges: Ints, rows: int, columns: int, width: int
) -> None:
    for i in range(edges[columns] * width):
        table[i] = ZERO
    for row in range(rows):
        for column in range(columns):
            at = row * columns + column
            entry = edges[column] + indices[at]
            if edges[column] <= entry < edges[column + 1]:
                for i in range(0, width, LANES):
                    so_far = load(table, entry * width + i, width - i)
                    store(table, entry * width + i, so_far + load(g, at * width + i, width - i), width - i)


def table_layout(indices: Array, sizes: tuple[int, ...]) -> tuple[Array, int, int]:
    """Where each column's table starts and ends, and the rows and columns of the indices."""
    return np.cumsum((0, *sizes), dtype=np.int32), indices.size // len(sizes), len(sizes)


@launches("embedding")
def embedding(program: Program, indices: Array, table: Array, y: Array, *, sizes: tuple[int, ...]) -> None:
    program.add(_embedding, indices, table, y, *table_layout(indices, sizes), table.shape[1])


launches("mask")(lambda program, flags, y: embedding(program, flags, MASK_TABLE, y, sizes=(2,)))


@launches("embedding_backward")
def embedding_backward(program: Program, g: Array, indices: Array, table: Array, *, sizes: tuple[int, ...]) -> None:
    program.add(_embedding_backward, g, indices, table, *table_layout(indices, sizes), table.shape[1])
