"""The kernel of the integer GRU: a block takes one sample through all its time steps, in one launch."""

from __future__ import annotations

from typing import Any

from minqat.kernels.cuda.intrinsics import barrier, offset, present, thread
from minqat.kernels.cuda.kernel import THREADS, Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.integer_formulas import GRU_SCALARS, gru_arrays, gru_code


@Kernel
def _int_gru(
    sample: int, projected: Shorts, first_hidden: Shorts, y: ShortsOut, weight: Ints, recurrent: Longs, bias: Longs,
    scalars: Longs, sigmoid: Ints, tanh: Ints, steps: int, width: int,
) -> None:  # fmt: skip
    for step in range(steps):
        row, later = sample * steps + step, min(step, 1)
        previous = offset(y, (row - 1) * width) if later else offset(first_hidden, sample * width)
        given, has_previous = offset(projected, row * 3 * width), later > 0 or present(first_hidden)
        factors, own = offset(recurrent, later * 3 * width), offset(scalars, later * GRU_SCALARS)
        for i in range(thread(), width, THREADS):
            y[row * width + i] = gru_code(
                given, previous, has_previous, weight, factors, bias, own, (sigmoid, tanh), i, width
            )
        barrier()


@launches("int_gru")
def gru(program: Program, projected: DeviceArray, hidden: DeviceArray | None, y: DeviceArray, **constants: Any) -> None:
    arrays = map(program.constant, gru_arrays(**constants))
    program.add(_int_gru, y.shape[0], projected, hidden, y, *arrays, *y.shape[1:])
