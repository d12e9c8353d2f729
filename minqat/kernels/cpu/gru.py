"""Kernels of the GRU: the whole time loop in one call."""

from __future__ import annotations

from typing import Any

from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Routine, absent, load, offset, present, store
from minqat.kernels.cpu.lstm import load_or_zero
from minqat.kernels.cpu.matmul import matmul, product_of, transpose
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import grid_or_off
from minqat.kernels.formulas import ZERO, gru_step, gru_step_backward, read_grid
from minqat.kernels.primitives import LANES, inline


@inline
def _load_gates(gates: Floats, at: int, width: int, n: int) -> Any:
    return load(gates, at, n), load(gates, at + width, n), load(gates, at + 2 * width, n)


@Kernel
def _gru(
    product: Routine, projected: Floats, first_hidden: Floats, weight: Floats, bias: Floats, entering: Floats,
    leaving: Floats, hidden_grid: Floats, hiddens: Floats, recurrents: Floats, raw_hiddens: Floats, transposed: Floats,
    batch: int, steps: int, width: int,
) -> None:  # fmt: skip
    grids, span = (read_grid(entering, 0, 1), read_grid(leaving, 0, 1), read_grid(hidden_grid, 0, 1)), 3 * width
    transpose((weight, width), transposed, span, width)
    for step in range(steps):
        previous = (offset(hiddens, (step - 1) * width), steps * width, 1) if step else (first_hidden, width, 1)
        out, depth = (offset(recurrents, step * span), steps * span), width if present(previous[0]) else 0
        matmul(product, previous, (transposed, span), (absent(weight), 0), out, batch, span, depth)
        for sample in range(batch):
            for i in range(0, width, LANES):
                n, row = width - i, sample * steps + step
                given = _load_gates(projected, row * span + i, width, n)
                recurrent = _load_gates(recurrents, row * span + i, width, n)
                hidden = load_or_zero(previous[0], sample * previous[1] + i, n)
                raw_hidden, hidden = gru_step(given, recurrent, load(bias, i, n), hidden, grids)
                store(raw_hiddens, row * width + i, raw_hidden, n)
                store(hiddens, row * width + i, hidden, n)


@Kernel
def _gru_backward(
    product: Routine, g: Floats, projected: Floats, history: Floats, weight: Floats, bias: Floats, recurrents: Floats,
    raw_hiddens: Floats, entering: Floats, leaving: Floats, hidden_grid: Floats, d_projected: Floats,
    d_recurrents: Floats, d_hidden: Floats, batch: int, steps: int, width: int,
) -> None:  # fmt: skip
    grids, span = (read_grid(entering, 0, 1), read_grid(leaving, 0, 1), read_grid(hidden_grid, 0, 1)), 3 * width
    for i in range(batch * width):
        d_hidden[i] = ZERO
    for step in range(steps - 1, -1, -1):
        for sample in range(batch):
            for i in range(0, width, LANES):
                n, at, gates = width - i, (sample * steps + step) * width + i, (sample * steps + step) * span + i
                arriving = load(d_hidden, sample * width + i, n) + load(g, at, n)
                given, recurrent = _load_gates(projected, gates, width, n), _load_gates(recurrents, gates, width, n)
                by_given, by_recurrent, carried = gru_step_backward(
                    arriving, given, recurrent, load(bias, i, n), load(history, at, n), load(raw_hiddens, at, n), grids
                )
                for gate in range(3):
                    store(d_projected, gates + gate * width, by_given[gate], n)
                    store(d_recurrents, gates + gate * width, by_recurrent[gate], n)
                store(d_hidden, sample * width + i, carried, n)
        rows = offset(d_recurrents, step * span), steps * span, 1
        matmul(product, rows, (weight, width), (d_hidden, width), (d_hidden, width), batch, width, span)


@launches("gru")
def gru(program: Program, *buffers: Any) -> None:
    inputs, grids, outputs = buffers[:4], map(grid_or_off, buffers[4:7]), buffers[7:]
    program.add(_gru, product_of(), *inputs, *grids, *outputs, program.scratch(inputs[2].size), *outputs[0].shape)


@launches("gru_backward")
def gru_backward(program: Program, *buffers: Any) -> None:
    inputs, grids, outputs = buffers[:7], map(grid_or_off, buffers[7:10]), buffers[10:]
    program.add(_gru_backward, product_of(), *inputs, *grids, *outputs, *inputs[0].shape)
