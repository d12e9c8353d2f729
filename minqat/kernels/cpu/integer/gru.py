"""The kernel of the integer GRU."""

from __future__ import annotations

from typing import Any

from minqat.core.op import Array
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Ints, Longs, Shorts, offset, present
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import GRU_SCALARS, gru_arrays, gru_code


@Kernel
def _gru(
    projected: Shorts, first_hidden: Shorts, y: Shorts, weight: Ints, recurrent: Longs, bias: Longs, scalars: Longs,
    sigmoid: Ints, tanh: Ints, batch: int, steps: int, width: int,
) -> None:  # fmt: skip
    for row in range(batch * steps):
        later = min(row % steps, 1)
        previous = offset(y, (row - 1) * width) if later else offset(first_hidden, row // steps * width)
        given, has_previous = offset(projected, row * 3 * width), later > 0 or present(first_hidden)
        factors, own = offset(recurrent, later * 3 * width), offset(scalars, later * GRU_SCALARS)
        for i in range(width):
            y[row * width + i] = gru_code(
                given, previous, has_previous, weight, factors, bias, own, (sigmoid, tanh), i, width
            )


@launches_in_shorts("int_gru")
def gru(program: Program, projected: Array, hidden: Array | None, y: Array, **constants: Any) -> None:
    program.add(_gru, projected, hidden, y, *gru_arrays(**constants), *y.shape)
