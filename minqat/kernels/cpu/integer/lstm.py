"""The kernel of the integer LSTM: the whole time loop in one call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, Q12
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.dense import needs_int64, packed_weight
from minqat.kernels.cpu.integer.elementwise import whole_table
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
    invoke,
    load,
    offset,
    read,
    store,
)
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import Whole, clamp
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
def _store_steps(steps: Ints, at: int, total: Whole, shift: int) -> None:
    """As Q3.12."""
    store(steps, at, clamp(rounded(total, shift), -(2**15), 2**15 - 1), LANES)


@inline
def _squash(table: Shorts, steps: Ints, start: int, size: int) -> None:
    """In place. `table` points to the entry for 0, and has one for every step."""
    for i in range(start, start + size):
        steps[i] = table[steps[i]]


@inline
def _whole(codes: Shorts, at: int, n: int) -> Whole:
    return convert(load(codes, at, n), np.int32)


@Kernel
def _lstm(
    product: Routine, projected: Shorts, weight: Items, starts: Items, recurrent: Ints, scalars: Longs, sigmoid: Shorts,
    tanh: Shorts, hidden: Shorts, cell: Shorts, y: Shorts, sums: Items, gates: Ints, batch: int, steps: int, width: int,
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
            for i in range(0, span, LANES):
                raw = long_product(_whole(projected, at + i, span - i) - own.input_zero, own.from_input)
                raw += long_product(load(sums, sample * span + i, LANES), load(recurrent, row * span + i, span - i))
                _store_steps(gates, i, raw, own.gate_shift)
            for gate in range(4):
                _squash(tanh if gate == 2 else sigmoid, gates, gate * width, width)
            for i in range(0, width, LANES):
                n, at = width - i, sample * width + i
                kept = load(gates, width + i, LANES) * (_whole(cell, at, n) - own.previous_zero)
                fresh = load(gates, i, LANES) * load(gates, 2 * width + i, LANES)
                raw = long_product(kept, own.kept) + long_product(fresh, own.from_candidate)
                codes = clamp(rounded(raw, own.cell_shift) + own.cell_zero, own.cell_low, own.cell_high)
                store(cell, at, convert(codes, np.int16), n)
                _store_steps(gates, span + i, long_product(codes - own.cell_zero, own.to_tanh), own.tanh_shift)
            _squash(tanh, gates, span, width)
            for i in range(0, width, LANES):
                raw = long_product(load(gates, 3 * width + i, LANES) * load(gates, span + i, LANES), own.to_hidden)
                result = placed(rounded(raw, own.hidden_shift) + own.hidden_zero, own.hidden_low, own.hidden_high)
                store(hidden, 2 * sample * pairs + i, result, width - i)
                store(y, (sample * steps + step) * width + i, result, width - i)


@functools.lru_cache(4)
def _every_step(table: bytes) -> Array:
    """All layers have the same two tables, and share the cache better for sharing these."""
    return whole_table(np.frombuffer(table, np.int64)[None], Q12)[0]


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
    tables = [_every_step(table.astype(np.int64).tobytes())[2**15 :] for table in (sigmoid_table, tanh_table)]
    scratch = program.scratch(4 * batch * width, packed.dtype), program.scratch(5 * width, np.int32)
    program.add(
        _lstm, product, projected, *constants, *tables, hidden, cell, y, *scratch, *y.shape, hidden.shape[1] // 2
    )
