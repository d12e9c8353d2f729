"""The kernel of the integer LSTM: a block takes one sample through all its time steps, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import Q12, table_spacing
from minqat.integer.ops.dense import centred_weight
from minqat.kernels.cuda.integer.products import by_term, byte_centre, fits_bytes
from minqat.kernels.cuda.integer.requantize import (
    own_field,
    padded_table,
    requantize,
    requantizer_at,
    requantizer_table,
    shifted,
)
from minqat.kernels.cuda.intrinsics import barrier, dot_of_bytes, offset, present, retyped, shared_memory, thread
from minqat.kernels.cuda.kernel import THREADS, Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.lstm import require_shared_memory
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.integer_formulas import look_up
from minqat.kernels.primitives import inline


@inline
def _put(vector: Any, i: int, value: int, narrow: int) -> None:
    if narrow:
        retyped(vector, np.int8)[i] = value
    else:
        vector[i] = value


@inline
def _dot(vector: Any, column: Ints, words: int, step: int, narrow: int) -> int:
    short, long = np.int32(0), 0
    for k in range(words if narrow else 0):
        short = dot_of_bytes(vector[k], column[k * step], short)
    for k in range(0 if narrow else words):
        long += vector[k] * column[k * step]
    return long + int(short)


@Kernel
def _int_lstm(
    sample: int, projected: Shorts, first_hidden: Shorts, first_cell: Shorts, weight: Ints, recurrent: Longs,
    requantizers: Longs, sigmoid: Ints, tanh: Ints, y: ShortsOut, last_cell: ShortsOut, sigmoid_spacing: int,
    tanh_spacing: int, steps: int, width: int, words: int, narrow: int,
) -> None:  # fmt: skip
    """`recurrent` holds each gate's multiplier and where its sum starts: for the first step, then for the others."""
    to_gate, to_cell, to_tanh, to_hidden = (
        requantizers,
        requantizer_at(requantizers, 1),
        requantizer_at(requantizers, 2),
        requantizer_at(requantizers, 3),
    )
    hidden, span = shared_memory(np.int32), 4 * width
    cell, gates, units = offset(hidden, width), offset(hidden, 2 * width), range(thread(), width, THREADS)
    for i in units:
        code = first_hidden[sample * width + i] if present(first_hidden) else to_hidden[2]
        _put(hidden, i, code - own_field(to_hidden, 0), narrow)
        cell[i] = first_cell[sample * width + i] - own_field(to_cell, 2) if present(first_cell) else 0
    for step in range(steps):
        row, later = sample * steps + step, min(step, 1)
        barrier()
        for i in range(thread(), span, THREADS):
            given, at = (projected[row * span + i] - own_field(to_gate, 0)) * to_gate[0], 2 * (later * span + i)
            total = _dot(hidden, offset(weight, i), words, span, narrow) + recurrent[at + 1]
            table, spacing = (tanh, tanh_spacing) if 2 * width <= i < 3 * width else (sigmoid, sigmoid_spacing)
            gates[i] = look_up(table, shifted(given + total * recurrent[at], to_gate) + 2**15, spacing)
        barrier()
        for i in units:
            input_gate, forget_gate, candidate, output_gate = (
                gates[i],
                gates[width + i],
                gates[2 * width + i],
                gates[3 * width + i],
            )
            total = forget_gate * cell[i] * own_field(to_cell, later) + input_gate * candidate * to_cell[0]
            cell[i] = centred = shifted(total, to_cell) - to_cell[2]
            squashed = look_up(tanh, requantize(centred, to_tanh) + 2**15, tanh_spacing)
            y[row * width + i] = code = requantize(output_gate * squashed, to_hidden)
            _put(hidden, i, code - own_field(to_hidden, 1), narrow)
    for i in units:
        last_cell[sample * width + i] = cell[i] + to_cell[2]


@launches("int_lstm")
def lstm(
    program: Program, projected: DeviceArray, hidden: DeviceArray | None, cell: DeviceArray | None, y: DeviceArray,
    last_cell: DeviceArray, *, grids: Sequence[Any], out: QParams, cell_grid: QParams, weight: Array,
    recurrent_multiplier: Array, multiplier: Array, shift: Array, sigmoid_table: Array, tanh_table: Array,
    weight_zero: Array | None = None,
) -> None:  # fmt: skip
    (batch, steps, width), centred, hiddens = y.shape, centred_weight(weight, weight_zero), (grids[1] or out, out)
    require_shared_memory(program, width, 6 * width)
    from_input, *kept, from_candidate, to_tanh, to_hidden = multiplier
    centres, narrow = [byte_centre(grid) for grid in hiddens], fits_bytes(centred, *hiddens)
    starts = [(centre - grid.zero_point[0]) * centred.sum(1) for centre, grid in zip(centres, hiddens)]
    requantizers = [
        requantizer_table(Q12, from_input, shift[0], grids[0].zero_point[0]),
        requantizer_table(cell_grid, from_candidate, shift[1], *kept, (grids[2] or cell_grid).zero_point[0]),
        requantizer_table(Q12, to_tanh, shift[2]),
        requantizer_table(out, to_hidden, shift[3], *centres),
    ]
    words, tables = by_term(centred, narrow), (sigmoid_table, tanh_table)
    constants = [
        program.constant(each) for each in (words, np.dstack([recurrent_multiplier, starts]), np.array(requantizers))
    ]
    constants += [padded_table(program, table) for table in tables]
    sizes = *(table_spacing(table, Q12) for table in tables), steps, width, len(words), narrow
    program.add(_int_lstm, batch, projected, hidden, cell, *constants, y, last_cell, *sizes, shared_bytes=4 * 6 * width)
