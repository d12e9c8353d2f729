"""Kernels of the integer ops that sum products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.dense import embedding_table
from minqat.kernels.cuda.dense import table_edges
from minqat.kernels.cuda.integer import tensor_cores
from minqat.kernels.cuda.integer.products import (
    Product,
    by_term,
    byte_centre,
    empty_square,
    output_code,
    padded,
    write_square,
)
from minqat.kernels.cuda.integer.requantize import requantizer_at, requantizer_table, shifted
from minqat.kernels.cuda.intrinsics import (
    QUAD,
    barrier,
    load_quad,
    offset,
    outer_product,
    present,
    shared_memory,
    split,
    thread,
)
from minqat.kernels.cuda.kernel import THREADS, Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, ceil_divide, launches
from minqat.kernels.cuda.threads import position, read
from minqat.kernels.primitives import inline

_HEIGHT, _WIDTH, _WORDS = 128, 32, 8  # of a tile, and its depth in words of four terms
_PANEL_ROW = _HEIGHT + QUAD


@inline
def _packed(codes: Any, centre: int) -> int:
    a, b, c, d = codes
    return (a - centre) & 255 | ((b - centre) & 255) << 8 | ((c - centre) & 255) << 16 | (d - centre) << 24


@Kernel
def _int_linear(
    block: int, x: Shorts, weight: Ints, requantizers: Longs, y: ShortsOut,
    rows: int, groups: int, inputs: int, outputs: int, centre: int,
) -> None:  # fmt: skip
    """A block makes a tile, and a thread a 4 x 4 square of it. Weight and requantizers are padded to whole tiles."""
    strips, words = (outputs + _WIDTH - 1) // _WIDTH, (inputs + QUAD * _WORDS - 1) // (QUAD * _WORDS) * _WORDS
    rest, strip = split(block, strips)
    tile, group = split(rest, groups)
    band, lane = split(thread(), _WORDS)
    top, left, columns = tile * _HEIGHT, strip * _WIDTH + QUAD * lane, strips * _WIDTH
    panel, sums = shared_memory(np.int32), empty_square()
    for start in range(0, words, _WORDS):
        term = QUAD * (start + lane)
        for number in range(_HEIGHT * _WORDS // THREADS):
            row = band + number * (THREADS // _WORDS)
            codes = read(x, ((top + row) * groups + group) * inputs + term, inputs - term if top + row < rows else 0)
            panel[lane * _PANEL_ROW + row] = _packed(codes, centre)
        barrier()
        for word in range(_WORDS):
            across = load_quad(weight, (group * words + start + word) * columns + left)
            sums = outer_product(sums, load_quad(panel, word * _PANEL_ROW + QUAD * band), across)
        barrier()
    top, mine = top + QUAD * band, requantizer_at(requantizers, group * columns + left)
    y = offset(y, (top * groups + group) * outputs + left)
    write_square(y, groups * outputs, sums, mine, rows - top, outputs - left)


@Kernel
def _int_linear_wide(
    block: int,
    x: Shorts,
    weight: Ints,
    requantizers: Longs,
    y: ShortsOut,
    rows: int,
    groups: int,
    inputs: int,
    outputs: int,
) -> None:
    row, column = split(position(block), outputs)
    if row < rows * groups:
        group, total = split(row, groups)[1], 0
        for term in range(inputs):
            total += x[row * inputs + term] * weight[(group * inputs + term) * outputs + column]
        y[row * outputs + column] = output_code(total, group * outputs + column, requantizers)


def linear_jobs(program: Program, product: Product) -> Callable[[DeviceArray, DeviceArray], None]:
    """A function that adds the layer's job on (x, y). All such jobs share one packed weight."""
    groups, inputs, outputs, narrow = product.groups, product.inputs, product.outputs, product.is_narrow
    centre = byte_centre(product.source) if narrow else 0
    words, requantizers = by_term(product.centred, narrow), product.requantizers(centre)
    if narrow:
        words, requantizers = padded(padded(words, -2, _WORDS), -1, _WIDTH), padded(requantizers, -2, _WIDTH)
    constants = program.constant(words), program.constant(requantizers)

    def add(x: DeviceArray, y: DeviceArray) -> None:
        rows = y.size // (groups * outputs)
        arguments = x, *constants, y, rows, groups, inputs, outputs
        if narrow:
            blocks = ceil_divide(rows, _HEIGHT) * groups * ceil_divide(outputs, _WIDTH)
            program.add(_int_linear, blocks, *arguments, centre, shared_bytes=4 * _WORDS * _PANEL_ROW)
        else:
            program.spread(_int_linear_wide, y.size, *arguments)

    return add


@launches("int_linear")
def linear(program: Program, x: DeviceArray, y: DeviceArray, **constants: Any) -> None:
    product = Product(**constants)
    if program.backend.use_tensor_cores and tensor_cores.takes(product):
        tensor_cores.add_linear(program, product, x, y)
    else:
        linear_jobs(program, product)(x, y)


@Kernel
def _int_embedding(
    block: int, indices: Ints, table: Shorts, y: ShortsOut, edges: Ints, count: int, columns: int, width: int
) -> None:
    at, i = split(position(block), width)
    if at < count:
        column = split(at, columns)[1]
        entry = edges[column] + indices[at]
        y[at * width + i] = table[(entry if edges[column] <= entry < edges[column + 1] else 0) * width + i]


@launches("int_embedding")
def embedding(
    program: Program, indices: DeviceArray, y: DeviceArray, *, grids: object, sizes: tuple[int, ...], **constants: Any
) -> None:
    table, edges = program.constant(embedding_table(**constants)), table_edges(program, sizes)
    program.spread(_int_embedding, y.size, indices, table, y, edges, indices.size, len(sizes), table.shape[1])


@Kernel
def _int_mix(
    block: int, a: Shorts, b: Shorts, terms: Longs, requantizer: Longs, y: ShortsOut,
    a_zero: int, rows: int, rows_each: int, depth: int, width: int,
) -> None:  # fmt: skip
    """A stack of products of two activations. Each term has a multiplier, and a zero point for b. No `a` is ones."""
    row, column = split(position(block), width)
    if row < rows:
        b, total = offset(b, split(row, rows_each)[0] * depth * width + column), 0
        for k in range(depth):
            left = a[row * depth + k] - a_zero if present(a) else 1
            total += left * terms[2 * k] * (b[k * width] - terms[2 * k + 1])
        y[row * width + column] = shifted(total, requantizer)


def _add_mix(
    program: Program, a: DeviceArray | None, b: DeviceArray, y: DeviceArray, depth: int, width: int,
    *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    terms = np.column_stack([np.full(depth, each, np.int64) for each in (multiplier, grids[-1].zero_point)])
    constants = program.constant(terms), program.constant(requantizer_table(out, 1, shift))
    sizes = y.size // width, y.size * depth // b.size, depth, width
    program.spread(_int_mix, y.size, a, b, *constants, y, grids[0].zero_point[0], *sizes)


@launches("int_weighted_sum", "int_matmul")
def matmul(program: Program, a: DeviceArray, b: DeviceArray, y: DeviceArray, **constants: Any) -> None:
    _add_mix(program, a, b, y, b.shape[-2], b.shape[-1], **constants)


@launches("int_sum")
def sum_over(program: Program, x: DeviceArray, y: DeviceArray, *, axis: int, **constants: Any) -> None:
    _add_mix(program, None, x, y, x.shape[axis], math.prod(x.shape[axis + 1 :]), **constants)
