"""The kernel of the integer LSTM: the whole time loop in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, Q12, table_spacing
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.dense import needs_int64, packed_weight
from minqat.kernels.cpu.integer.requantize import FIELDS, group_requantizers, read_requantizer, requantize, shifted
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Ints, Items, Longs, Routine, Shorts, convert, gather, invoke, load, offset, store
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import Whole, between
from minqat.kernels.primitives import LANES, inline


@inline
def _squash(table: Ints, codes: Whole) -> Whole:
    """`table` holds its spacing, then each entry beside the rise to the next one."""
    position = convert(codes, np.int32) + 2**15
    index = (position >> table[0]) * 2 + 1
    return between(gather(table, index), gather(table, index + 1), position, table[0])


@inline
def _long(values: Any, at: int, n: int) -> Whole:
    return convert(load(values, at, n), np.int64)


@Kernel
def _lstm(
    product: Routine, projected: Shorts, weight: Items, starts: Items, recurrent: Longs, scalars: Longs,
    requantizers: Longs, sigmoid: Ints, tanh: Ints, hidden: Shorts, cell: Shorts, y: Shorts, sums: Items, gates: Ints,
    batch: int, steps: int, width: int, pairs: int,
) -> None:  # fmt: skip
    """`hidden` and `cell` hold the first state, and are updated in place. Row 0 of a constant serves step 0."""
    to_gate, to_cell = read_requantizer(requantizers, 0), read_requantizer(requantizers, FIELDS)
    to_tanh, to_hidden = read_requantizer(requantizers, 2 * FIELDS), read_requantizer(requantizers, 3 * FIELDS)
    span, input_zero, from_input, from_candidate, cell_zero = 4 * width, scalars[0], scalars[1], scalars[4], scalars[6]
    for step in range(steps):
        row = min(step, 1)
        kept, previous_zero = scalars[2 + row], scalars[5 + row]
        invoke(product, (hidden, pairs, 1, weight, span, offset(starts, row * span), 0, sums, span, batch, span, pairs))
        for sample in range(batch):
            at = (sample * steps + step) * span
            for gate in range(4):
                for i in range(gate * width, (gate + 1) * width, LANES):
                    n = (gate + 1) * width - i
                    raw = (_long(projected, at + i, n) - input_zero) * from_input
                    raw += _long(sums, sample * span + i, n) * load(recurrent, row * span + i, n)
                    store(gates, sample * span + i, _squash(tanh if gate == 2 else sigmoid, shifted(raw, to_gate)), n)
        for sample in range(batch):
            for i in range(0, width, LANES):
                n, at = width - i, sample * span + i
                previous = _long(cell, sample * width + i, n) - previous_zero
                fresh = convert(load(gates, at, n) * load(gates, at + 2 * width, n), np.int64)
                codes = shifted(_long(gates, at + width, n) * previous * kept + fresh * from_candidate, to_cell)
                store(cell, sample * width + i, codes, n)
                squashed = _squash(tanh, requantize(convert(codes, np.int64) - cell_zero, to_tanh))
                codes = requantize(convert(load(gates, at + 3 * width, n) * squashed, np.int64), to_hidden)
                store(hidden, 2 * sample * pairs + i, codes, n)
                store(y, (sample * steps + step) * width + i, codes, n)


def _with_rises(table: Array) -> Array:
    entries = np.column_stack([table[0], np.diff(table[0], append=table[0, -1])])
    return np.array([table_spacing(table, Q12), *entries.flat], np.int32)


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
    scalars = np.concatenate([grids[0].zero_point, multiplier[:4], *[grid.zero_point for grid in cells]])
    factors = np.array([1, 1, *multiplier[4:]])
    requantizers = np.concatenate(
        [group_requantizers(g, 1, m, s) for g, m, s in zip((Q12, cell_grid, Q12, out), factors, shift)]
    )
    constants = packed, starts, np.ascontiguousarray(recurrent_multiplier), scalars, requantizers
    tables = _with_rises(sigmoid_table), _with_rises(tanh_table)
    scratch = program.scratch(4 * batch * width, packed.dtype), program.scratch(4 * batch * width)
    program.add(
        _lstm, product, projected, *constants, *tables, hidden, cell, y, *scratch, *y.shape, hidden.shape[1] // 2
    )
