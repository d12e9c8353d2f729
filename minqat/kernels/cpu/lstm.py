"""Kernels of the LSTM: the whole time loop in one call."""

from __future__ import annotations

from typing import Any

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Routine, absent, load, offset, present, splat, store
from minqat.kernels.cpu.matmul import matmul, product_of, transpose
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import grid_or_off
from minqat.kernels.formulas import ZERO, fake_quant, lstm_step, lstm_step_backward, read_grid
from minqat.kernels.primitives import LANES, inline


@inline
def load_gates(gates: Floats, at: int, width: int, n: int) -> Any:
    return (
        load(gates, at, n),
        load(gates, at + width, n),
        load(gates, at + 2 * width, n),
        load(gates, at + 3 * width, n),
    )


@inline
def load_or_zero(values: Floats, at: int, n: int) -> Any:
    return load(values, at, n) if present(values) else splat(ZERO)


@inline
def _read_grids(entering: Floats, leaving: Floats, cell: Floats, hidden: Floats) -> Any:
    return read_grid(entering, 0, 1), read_grid(leaving, 0, 1), read_grid(cell, 0, 1), read_grid(hidden, 0, 1)


@Kernel
def _lstm(
    product: Routine, projected: Floats, first_hidden: Floats, first_cell: Floats, weight: Floats,
    entering: Floats, leaving: Floats, cell_grid: Floats, hidden_grid: Floats,
    hiddens: Floats, cells: Floats, raw_gates: Floats, raw_cells: Floats, raw_hiddens: Floats,
    transposed: Floats, batch: int, steps: int, width: int,
) -> None:  # fmt: skip
    grids, span = _read_grids(entering, leaving, cell_grid, hidden_grid), 4 * width
    transpose((weight, width), transposed, span, width)
    for step in range(steps):
        previous = (offset(hiddens, (step - 1) * width), steps * width, 1) if step else (first_hidden, width, 1)
        initial, out = (offset(projected, step * span), steps * span), (offset(raw_gates, step * span), steps * span)
        matmul(product, previous, (transposed, span), initial, out, batch, span, width if present(previous[0]) else 0)
        for sample in range(batch):
            for i in range(0, width, LANES):
                n, row, state = width - i, sample * steps + step, sample * width + i
                cell = load_or_zero(cells if step else first_cell, state, n)
                raw_cell, cell, raw_hidden, hidden = lstm_step(
                    load_gates(raw_gates, row * span + i, width, n), cell, grids
                )
                store(cells, state, cell, n)
                store(raw_cells, row * width + i, raw_cell, n)
                store(raw_hiddens, row * width + i, raw_hidden, n)
                store(hiddens, row * width + i, hidden, n)


@Kernel
def _lstm_backward(
    product: Routine, g: Floats, g_cell: Floats, first_cell: Floats, weight: Floats, raw_gates: Floats,
    raw_cells: Floats, raw_hiddens: Floats, entering: Floats, leaving: Floats, cell_grid: Floats, hidden_grid: Floats,
    d_gates: Floats, d_hidden: Floats, d_cell: Floats, d_hiddens: Floats, batch: int, steps: int, width: int,
) -> None:  # fmt: skip
    grids, span = _read_grids(entering, leaving, cell_grid, hidden_grid), 4 * width
    for i in range(batch * width):
        d_hidden[i], d_cell[i] = ZERO, g_cell[i] if present(g_cell) else ZERO
    for step in range(steps - 1, -1, -1):
        for sample in range(batch):
            for i in range(0, width, LANES):
                n, row, state = width - i, sample * steps + step, sample * width + i
                at = row * width + i
                arriving = load(d_hidden, state, n) + load_or_zero(g, at, n)
                previous = (
                    fake_quant(load(raw_cells, at - width, n), grids[2])[0]
                    if step
                    else load_or_zero(first_cell, state, n)
                )
                gates, raw_cell, raw_hidden = (
                    load_gates(raw_gates, row * span + i, width, n),
                    load(raw_cells, at, n),
                    load(raw_hiddens, at, n),
                )
                by_gate, by_cell = lstm_step_backward(
                    arriving, load(d_cell, state, n), gates, previous, raw_cell, raw_hidden, grids
                )
                for gate in range(4):
                    store(d_gates, row * span + gate * width + i, by_gate[gate], n)
                store(d_cell, state, by_cell, n)
                store(d_hiddens, at, arriving, n)
        rows = offset(d_gates, step * span), steps * span, 1
        matmul(product, rows, (weight, width), (absent(g), 0), (d_hidden, width), batch, width, span)


@launches("lstm")
def lstm(program: Program, *buffers: Any) -> None:
    inputs, grids, outputs = buffers[:4], buffers[4:8], buffers[8:]
    weight: Array = inputs[3]
    program.add(
        _lstm,
        product_of(),
        *inputs,
        *map(grid_or_off, grids),
        *outputs,
        program.scratch(weight.size),
        *outputs[0].shape,
    )


@launches("lstm_backward")
def lstm_backward(program: Program, *buffers: Any) -> None:
    inputs, grids, outputs = buffers[:7], buffers[7:11], buffers[11:]
    program.add(_lstm_backward, product_of(), *inputs, *map(grid_or_off, grids), *outputs, *outputs[-1].shape)
