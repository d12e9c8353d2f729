"""The kernel of the integer LSTM: the whole time loop in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, Q12, table_spacing
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.dense import needs_int64, packed_weight
from minqat.kernels.cpu.integer.requantize import (
    long_product,
    placed,
    rounded,
)
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Ints,
    Items,
    Longs,
    Routine,
    Shorts,
    convert,
    gather,
    invoke,
    load,
    offset,
    read,
    store,
)
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import Whole, between, clamp
from minqat.kernels.primitives import LANES, inline


class _Cell(NamedTuple):
    """The scalars of a step."""

    input_zero: int
    from_input: int
    previous_zero: int
    kept: int
    from_candidate: int
    to_tanh: int
    to_hidden: int
    gate_shift: int
    cell_shift: int
    tanh_shift: int
    hidden_shift: int
    cell_zero: int
    cell_low: int
    cell_high: int
    hidden_zero: int
    hidden_low: int
    hidden_high: int


@inline
def _squash(table: Ints, steps: Whole) -> Whole:
    """Of steps of Q3.12. `table` holds its spacing, then each entry beside the next one, as a pair of int16."""
    position = clamp(steps, -(2**15), 2**15 - 1) + 2**15
    entries = gather(offset(table, 1), position >> table[0])
    below = (entries << 16) >> 16
    return between(below, (entries >> 16) - below, position, table[0])


@inline
def _whole(codes: Shorts, at: int, n: int) -> Whole:
    return convert(load(codes, at, n), np.int32)


@Kernel
def _lstm(
    product: Routine, projected: Shorts, weight: Items, starts: Items, recurrent: Ints, scalars: Longs, sigmoid: Ints,
    tanh: Ints, hidden: Shorts, cell: Shorts, y: Shorts, sums: Items, gates: Ints, batch: int, steps: int, width: int,
    pairs: int,
) -> None:  # fmt: skip
    """`hidden` and `cell` hold the first state, and are updated in place. Row 0 of a constant serves step 0."""
    span = 4 * width
    for step in range(steps):
        row = min(step, 1)
        own = read(_Cell, scalars, row)
        invoke(product, (hidden, pairs, 1, weight, span, offset(starts, row * span), 0, sums, span, batch, span, pairs))
        for sample in range(batch):
            at = (sample * steps + step) * span
            for gate in range(4):
                for i in range(gate * width, (gate + 1) * width, LANES):
                    n = (gate + 1) * width - i
                    raw = long_product(_whole(projected, at + i, n) - own.input_zero, own.from_input)
                    raw += long_product(load(sums, sample * span + i, n), load(recurrent, row * span + i, n))
                    store(gates, i, _squash(tanh if gate == 2 else sigmoid, rounded(raw, own.gate_shift)), LANES)
            for i in range(0, width, LANES):
                n, at = width - i, sample * width + i
                kept = load(gates, width + i, LANES) * (_whole(cell, at, n) - own.previous_zero)
                fresh = load(gates, i, LANES) * load(gates, 2 * width + i, LANES)
                raw = long_product(kept, own.kept) + long_product(fresh, own.from_candidate)
                codes = clamp(rounded(raw, own.cell_shift) + own.cell_zero, own.cell_low, own.cell_high)
                store(cell, at, convert(codes, np.int16), n)
                squashed = _squash(tanh, rounded(long_product(codes - own.cell_zero, own.to_tanh), own.tanh_shift))
                raw = long_product(load(gates, 3 * width + i, LANES) * squashed, own.to_hidden)
                result = placed(rounded(raw, own.hidden_shift) + own.hidden_zero, own.hidden_low, own.hidden_high)
                store(hidden, 2 * sample * pairs + i, result, n)
                store(y, (sample * steps + step) * width + i, result, n)


def _with_neighbours(table: Array) -> Array:
    pairs = np.column_stack([table[0], np.append(table[0, 1:], 0)]).astype(CODE).view(np.int32)
    return np.append(np.int32(table_spacing(table, Q12)), pairs)


@launches_in_shorts("int_lstm")
def lstm(
    program: Program, projected: Array, first_hidden: Array | None, first_cell: Array | None, y: Array, cell: Array,
    *, grids: Sequence[Any], out: QParams, cell_grid: QParams, weight: Array, recurrent_multiplier: Array,
    multiplier: Array, shift: Array, sigmoid_table: Array, tanh_table: Array, weight_zero: Array | None = None,
) -> None:  # fmt: skip
    (batch, _, width), centred = y.shape, centred_weight(weight, weight_zero)
    hiddens, cells = [grids[1] or out, out], [grids[2] or cell_grid, cell_grid]
    product, packed = packed_weight(centred, any(needs_int64(centred, accumulator_bound(g, centred)) for g in hiddens))
    starts = np.array([-grid.zero_point * centred.sum(-1) for grid in hiddens]).astype(packed.dtype)
    hidden = np.zeros((batch, width + width % 2), CODE)
    for state, given, grid in ((hidden[:, :width], first_hidden, out), (cell, first_cell, cell_grid)):
        copy(program, grid.zero_point.astype(CODE) if given is None else given, state)
    from_input, *kept, from_candidate, to_tanh, to_hidden = multiplier
    ends = [each for grid in (cell_grid, out) for each in (grid.zero_point[0], grid.lows[0], grid.qmax)]
    scalars = [
        _Cell(
            grids[0].zero_point[0],
            from_input,
            grid.zero_point[0],
            factor,
            from_candidate,
            to_tanh,
            to_hidden,
            *shift,
            *ends,
        )
        for grid, factor in zip(cells, kept)
    ]
    constants = packed, starts, np.ascontiguousarray(recurrent_multiplier, np.int32), np.array(scalars)
    tables = _with_neighbours(sigmoid_table), _with_neighbours(tanh_table)
    scratch = program.scratch(4 * batch * width, packed.dtype), program.scratch(4 * width, np.int32)
    program.add(
        _lstm, product, projected, *constants, *tables, hidden, cell, y, *scratch, *y.shape, hidden.shape[1] // 2
    )
