"""Kernels of the GRU: a block takes one sample through all its time steps, in one launch."""

from __future__ import annotations

from typing import Any

from minqat.kernels.cuda.intrinsics import barrier, offset, present, scatter, thread
from minqat.kernels.cuda.kernel import THREADS, Floats, FloatsOut, Kernel
from minqat.kernels.cuda.program import launches
from minqat.kernels.cuda.rounding import site_grid
from minqat.kernels.formulas import ZERO, gru_step, gru_step_backward
from minqat.kernels.primitives import fma, inline


@inline
def _gates(values: Floats, at: int, width: int) -> Any:
    return values[at], values[at + width], values[at + 2 * width]


@Kernel
def _gru(
    sample: int, projected: Floats, first_hidden: Floats, weight: Floats, bias: Floats, entering: Floats,
    leaving: Floats, hidden_grid: Floats, hiddens: FloatsOut, recurrents: FloatsOut, raw_hiddens: FloatsOut, steps: int,
    width: int,
) -> None:  # fmt: skip
    grids = site_grid(entering), site_grid(leaving), site_grid(hidden_grid)
    for step in range(steps):
        row, has_previous = sample * steps + step, step > 0 or present(first_hidden)
        previous = offset(hiddens, (row - 1) * width) if step else offset(first_hidden, sample * width)
        for i in range(thread(), width, THREADS):
            at = 3 * row * width + i
            for gate in range(3):
                total = ZERO
                for k in range(width if has_previous else 0):
                    total = fma(previous[k], weight[(gate * width + i) * width + k], total)
                recurrents[at + gate * width] = total
            given, recurrent = _gates(projected, at, width), _gates(recurrents, at, width)
            raw_hidden, hidden = gru_step(given, recurrent, bias[i], previous[i] if has_previous else ZERO, grids)
            raw_hiddens[row * width + i], hiddens[row * width + i] = raw_hidden, hidden
        barrier()


@Kernel
def _gru_backward(
    sample: int, g: Floats, projected: Floats, history: Floats, weight: Floats, bias: Floats, recurrents: Floats,
    raw_hiddens: Floats, entering: Floats, leaving: Floats, hidden_grid: Floats, d_projected: FloatsOut,
    d_recurrents: FloatsOut, d_hidden: FloatsOut, steps: int, width: int,
) -> None:  # fmt: skip
    grids = site_grid(entering), site_grid(leaving), site_grid(hidden_grid)
    d_hidden = offset(d_hidden, sample * width)
    for step in range(steps - 1, -1, -1):
        row = sample * steps + step
        for i in range(thread(), width, THREADS):
            at, gates = row * width + i, 3 * row * width + i
            arriving = g[at] + (d_hidden[i] if step + 1 < steps else ZERO)
            given, recurrent = _gates(projected, gates, width), _gates(recurrents, gates, width)
            by_given, by_recurrent, d_hidden[i] = gru_step_backward(
                arriving, given, recurrent, bias[i], history[at], raw_hiddens[at], grids
            )
            scatter(d_projected, gates, width, 3, by_given)
            scatter(d_recurrents, gates, width, 3, by_recurrent)
        barrier()
        for i in range(thread(), width, THREADS):
            total = d_hidden[i]
            for k in range(3 * width):
                total = fma(d_recurrents[3 * row * width + k], weight[k * width + i], total)
            d_hidden[i] = total


launches("gru")(lambda program, *buffers: program.add(_gru, buffers[-1].shape[0], *buffers, *buffers[-1].shape[1:]))
launches("gru_backward")(lambda program, g, *rest: program.add(_gru_backward, g.shape[0], g, *rest, *g.shape[1:]))
