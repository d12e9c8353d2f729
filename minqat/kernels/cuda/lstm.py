"""Kernels of the LSTM: a block takes one sample through all its time steps, in one launch.

Each step multiplies a vector by the same matrix, so as much of that as fits stays in shared memory. Threads
take four columns of a slice of its rows, and whoever needs a column adds up the slices' sums.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError
from minqat.kernels.cuda.intrinsics import (
    QUAD,
    barrier,
    each,
    load_quad,
    offset,
    present,
    shared_memory,
    split,
    store_quad,
    thread,
)
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.movement import copy, pad
from minqat.kernels.cuda.program import Program, ceil_divide, launches
from minqat.kernels.cuda.rounding import site_grid
from minqat.kernels.formulas import ZERO, Real, fake_quant, lstm_step, lstm_step_backward
from minqat.kernels.primitives import fma, inline

_THREADS = 512
_kernel = functools.partial(Kernel, threads=_THREADS)


@inline
def _scaled_add(weight: Real, total: Real, value: Real) -> Real:
    return fma(weight, value, total)


@inline
def _take_rows(matrix: Any, vector: Any, sums: Any, row: int, stop: int, step: int, columns: int) -> tuple[Any, int]:
    """Add every `step`-th row, times its value in the vector, to four sums. Also returns the next row."""
    while row + 3 * step < stop:  # four loads in flight
        a, b = load_quad(matrix, row * columns), load_quad(matrix, (row + step) * columns)
        c, d = load_quad(matrix, (row + 2 * step) * columns), load_quad(matrix, (row + 3 * step) * columns)
        sums = each(_scaled_add, b, each(_scaled_add, a, sums, vector[row]), vector[row + step])
        sums = each(_scaled_add, d, each(_scaled_add, c, sums, vector[row + 2 * step]), vector[row + 3 * step])
        row += 4 * step
    while row < stop:
        sums, row = each(_scaled_add, load_quad(matrix, row * columns), sums, vector[row]), row + step
    return sums, row


@inline
def _lay_out(matrix: Any, rows: int, columns: int, slices: int, cached: int) -> tuple[Any, Any, Any]:
    """Shared memory for the product: what `_multiply` needs, its vector, and a free value for each cell."""
    cache = shared_memory(np.float32)
    partial = offset(cache, cached * columns)
    vector = offset(partial, slices * columns)
    for at in range(QUAD * thread(), cached * columns, QUAD * _THREADS):
        store_quad(cache, at, load_quad(matrix, at))
    mine = split(QUAD * thread(), columns)
    return (matrix, cache, partial, rows, columns, slices, cached, mine), vector, offset(vector, rows)


@inline
def _multiply(product: Any, vector: Any) -> None:
    matrix, cache, partial, rows, columns, slices, cached, (number, first) = product
    barrier()
    column = first if number < slices else columns
    while column < columns:
        sums, row = _take_rows(offset(cache, column), vector, (ZERO, ZERO, ZERO, ZERO), number, cached, slices, columns)
        sums, row = _take_rows(offset(matrix, column), vector, sums, row, rows, slices, columns)
        store_quad(partial, number * columns + column, sums)
        column += QUAD * _THREADS
    barrier()


@inline
def _column(product: Any, column: int) -> Real:
    partial, columns, slices = product[2], product[4], product[5]
    total = partial[column]
    for number in range(1, slices):
        total += partial[number * columns + column]
    return total


@inline
def _four(gates: Any, at: int, width: int) -> Any:
    return gates[at], gates[at + width], gates[at + 2 * width], gates[at + 3 * width]


@inline
def _put_four(gates: Any, at: int, width: int, values: Any) -> None:
    gates[at], gates[at + width], gates[at + 2 * width], gates[at + 3 * width] = values


@inline
def _or_zero(values: Any, at: int) -> Real:
    return values[at] if present(values) else ZERO


@_kernel
def _lstm(
    sample: int, projected: Floats, first_hidden: Floats, first_cell: Floats, by_unit: Floats,
    entering: Floats, leaving: Floats, cell_grid: Floats, hidden_grid: Floats,
    hiddens: FloatsOut, last_cell: FloatsOut, raw_gates: FloatsOut, raw_cells: FloatsOut, raw_hiddens: FloatsOut,
    steps: int, width: int, slices: int, cached: int,
) -> None:  # fmt: skip
    """`by_unit` is the weight as (hidden, unit, gate), so that a unit's four gates are one quad."""
    grids = site_grid(entering), site_grid(leaving), site_grid(cell_grid), site_grid(hidden_grid)
    product, hidden, cell = _lay_out(by_unit, width, 4 * width, slices, cached)
    units = range(thread(), width, _THREADS)
    for i in units:
        hidden[i], cell[i] = _or_zero(first_hidden, sample * width + i), _or_zero(first_cell, sample * width + i)
    for row in range(sample * steps, (sample + 1) * steps):
        # The first unit's inputs arrive during the product.
        early = _four(projected, row * 4 * width + min(thread(), width - 1), width)
        _multiply(product, hidden)
        for i in units:
            gates = early if i < _THREADS else _four(projected, row * 4 * width + i, width)
            for number in range(slices):
                gates = each(_scaled_add, load_quad(product[2], (number * width + i) * 4), gates, np.float32(1))
            at = row * width + i
            raw_cells[at], cell[i], raw_hiddens[at], hidden[i] = lstm_step(gates, cell[i], grids)
            _put_four(raw_gates, row * 4 * width + i, width, gates)
            hiddens[at] = hidden[i]
    for i in units:
        last_cell[sample * width + i] = cell[i]


@inline
def _saved(arrays: Any, row: int, width: int, i: int, is_first: bool) -> Any:
    """What the forward pass left for one unit at one step, and the gradient that arrives there."""
    g, raw_gates, raw_cells, raw_hiddens = arrays
    at = row * width + i
    gates = _four(raw_gates, row * 4 * width + i, width)
    return _or_zero(g, at), gates, raw_cells[at if is_first else at - width], raw_cells[at], raw_hiddens[at]


@_kernel
def _lstm_backward(
    sample: int, g: Floats, g_cell: Floats, first_cell: Floats, weight: Floats,
    raw_gates: Floats, raw_cells: Floats, raw_hiddens: Floats,
    entering: Floats, leaving: Floats, cell_grid: Floats, hidden_grid: Floats,
    d_gates: FloatsOut, d_first_hidden: FloatsOut, d_first_cell: FloatsOut, d_hiddens: FloatsOut,
    steps: int, width: int, slices: int, cached: int,
) -> None:  # fmt: skip
    """The weight's rows are padded to whole quads."""
    grids = site_grid(entering), site_grid(leaving), site_grid(cell_grid), site_grid(hidden_grid)
    product, by_gate, d_cell = _lay_out(weight, 4 * width, (width + QUAD - 1) // QUAD * QUAD, slices, cached)
    units, arrays, first = range(thread(), width, _THREADS), (g, raw_gates, raw_cells, raw_hiddens), sample * steps
    for i in units:
        d_cell[i] = _or_zero(g_cell, sample * width + i)
    last, mine = first + steps - 1, min(thread(), width - 1)
    early = _saved(arrays, last, width, mine, last == first)
    for row in range(last, first - 1, -1):
        for i in units:
            saved = early if i < _THREADS else _saved(arrays, row, width, i, row == first)
            arriving, gates, raw_previous, raw_cell, raw_hidden = saved
            arriving += _column(product, i) if row < last else ZERO
            previous = (
                fake_quant(raw_previous, grids[2])[0] if row > first else _or_zero(first_cell, sample * width + i)
            )
            gradients, d_cell[i] = lstm_step_backward(arriving, d_cell[i], gates, previous, raw_cell, raw_hidden, grids)
            _put_four(by_gate, i, width, gradients)
            _put_four(d_gates, row * 4 * width + i, width, gradients)
            d_hiddens[row * width + i] = arriving
        early = _saved(arrays, max(first, row - 1), width, mine, row - 1 <= first)
        _multiply(product, by_gate)
    for i in units:
        d_first_hidden[sample * width + i], d_first_cell[sample * width + i] = _column(product, i), d_cell[i]


def require_shared_memory(program: Program, width: int, words: int) -> None:
    if 4 * words > program.driver.shared_bytes:
        raise MinqatError(f"An LSTM of width {width} is too wide for the {program.driver.name}. Use the cpu device.")


def _add(program: Program, kernel: Kernel, buffers: Any, sequence: DeviceArray, rows: int, columns: int) -> None:
    batch, steps, width = sequence.shape
    slices = max(1, min(QUAD * _THREADS // columns, rows // 8))
    others, room = slices * columns + rows + width, program.driver.shared_bytes // 4
    require_shared_memory(program, width, others)
    cached = min(rows, (room - others) // columns)
    program.add(kernel, batch, *buffers, steps, width, slices, cached, shared_bytes=4 * (others + cached * columns))


@launches("lstm")
def lstm(program: Program, *buffers: Any) -> None:
    weight, hiddens = buffers[3], buffers[8]
    width, by_unit = weight.shape[1], program.scratch(weight.size)
    copy(program, weight, by_unit, (width, width, 4), (1, width, width * width))
    _add(program, _lstm, (*buffers[:3], by_unit, *buffers[4:]), hiddens, width, 4 * width)


@launches("lstm_backward")
def lstm_backward(program: Program, *buffers: Any) -> None:
    weight, raw_cells = buffers[3], buffers[5]
    rows, width = weight.shape
    columns = QUAD * ceil_divide(width, QUAD)
    padded = program.scratch(rows * columns)._replace(shape=(rows, columns))
    pad(program, weight, padded, axis=1, before=0, after=columns - width)
    _add(program, _lstm_backward, (*buffers[:3], padded, *buffers[4:]), raw_cells, rows, columns)
