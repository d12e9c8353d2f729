"""The integer LSTM: Q3.12 into each sigmoid and tanh, Q0.15 out, and an int16 cell.

The first hidden state and cell arrive on grids of their own, so multipliers have two rows: row 0 serves the
first step, and row 1 all later ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import (
    Q12,
    Q15,
    build_table,
    code_spec,
    fixed_point,
    require_fits,
    require_shapes,
    require_single,
    round_shift,
)
from minqat.integer.ops.dense import (
    Constants,
    accumulator_bound,
    centred_weight,
    shape_of,
    weight_constants,
)
from minqat.integer.ops.elementwise import look_up, require_table
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require
from minqat.ops.dense import exact_product
from minqat.ops.elementwise import sigmoid

Grids = Sequence[Any]  # of the projected input, and of the first hidden state and cell, which may be None
_GATE_BOUND = 2**15


def gate_constants(
    projected: QParams, hiddens: Sequence[QParams], weight: Array, weight_grid: QParams
) -> tuple[Constants, Array, Array]:
    """What brings a recurrent layer's gates to Q3.12: its arrays, the projected input's multiplier, and the shift."""
    centred, to_gate = centred_weight(weight, weight_grid.zero_point), 1 / Q12.scale[0]
    factors = [grid.scale * scale * to_gate for grid in hiddens for scale in weight_grid.scale]
    bounds = np.concatenate([accumulator_bound(grid, centred) for grid in hiddens])
    # A gate has two terms, but all gates share one shift: the largest factor and the largest bound set it.
    extremes = [projected.scale.item() * to_gate, np.max(factors)]
    (from_input, _), shift = fixed_point(extremes, [projected.reach, bounds.max()])
    recurrent = np.rint(np.ldexp(np.reshape(factors, (2, -1)), shift))
    arrays = weight_constants(weight, weight_grid) | {
        "recurrent_multiplier": np.minimum(recurrent, 2**31 - 1).astype(np.int64),
        "sigmoid_table": build_table(sigmoid, Q12, Q15),
        "tanh_table": build_table(np.tanh, Q12, Q15),
    }
    return arrays, from_input, shift


def require_gates(
    projected: QParams, hiddens: Sequence[QParams], centred: Array, from_input: Array, recurrent_multiplier: Array,
    shift: Array, tables: Sequence[Array],
) -> None:  # fmt: skip
    require_shapes((2, len(centred)), recurrent_multiplier=recurrent_multiplier)
    for table in tables:
        require_table(table, Q12, Q15)
    for grid, multipliers in zip(hiddens, recurrent_multiplier):
        bound = accumulator_bound(grid, centred)
        require(bound.max() < 2**53, "Its accumulator could overflow 53 bits.")
        require_fits(shift, (projected.reach, from_input), (bound, multipliers))


def lstm_constants(grids: Grids, weight: Array, weight_grid: QParams, out: QParams, cell: QParams) -> Constants:
    cells, unit, to_gate, to_cell = [grids[2] or cell, cell], Q15.scale[0], 1 / Q12.scale[0], 1 / cell.scale.item()
    constants, from_input, gate_shift = gate_constants(grids[0], [grids[1] or out, out], weight, weight_grid)
    (*kept, from_candidate), cell_shift = fixed_point(
        [*(unit * grid.scale.item() * to_cell for grid in cells), unit * unit * to_cell],
        [*(_GATE_BOUND * grid.reach for grid in cells), _GATE_BOUND**2],
    )
    (to_tanh,), tanh_shift = fixed_point([cell.scale.item() * to_gate], [cell.reach])
    (to_hidden,), hidden_shift = fixed_point([unit * unit / out.scale.item()], [_GATE_BOUND**2])
    return constants | {
        "multiplier": np.array([from_input, *kept, from_candidate, to_tanh, to_hidden]),
        "shift": np.array([gate_shift, cell_shift, tanh_shift, hidden_shift]),
    }


def int_lstm(
    projected: Array, hidden: Array | None, cell: Array | None, *, grids: Grids, out: QParams, cell_grid: QParams,
    weight: Array, recurrent_multiplier: Array, multiplier: Array, shift: Array, sigmoid_table: Array,
    tanh_table: Array, weight_zero: Array | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    from_input, *kept, from_candidate, to_tanh, to_hidden = multiplier
    gate_shift, cell_shift, tanh_shift, hidden_shift = shift
    weight, zeros = centred_weight(weight, weight_zero), np.zeros((len(projected), weight.shape[1]), np.int64)
    h, c = (zeros if codes is None else grid.centred(codes) for codes, grid in zip((hidden, cell), grids[1:]))
    hiddens = []
    for step, x in enumerate(grids[0].centred(projected).swapaxes(0, 1)):
        row = min(step, 1)
        gates = Q12.place(
            round_shift(x * from_input + exact_product(h, weight) * recurrent_multiplier[row], gate_shift)
        )
        tables = sigmoid_table, sigmoid_table, tanh_table, sigmoid_table
        input_gate, forget_gate, candidate, output_gate = (
            look_up(t, Q12, gate) for t, gate in zip(tables, np.split(gates, 4, -1))
        )
        last_cell = cell_grid.place(
            round_shift(forget_gate * c * kept[row] + input_gate * candidate * from_candidate, cell_shift)
        )
        c = cell_grid.centred(last_cell)
        squashed = look_up(tanh_table, Q12, Q12.place(round_shift(c * to_tanh, tanh_shift)))
        hiddens.append(out.place(round_shift(output_gate * squashed * to_hidden, hidden_shift)))
        h = out.centred(hiddens[-1])
    return np.stack(hiddens, 1), last_cell


def _infer(
    projected: Spec, hidden: Spec | None, cell: Spec | None, *, grids: Grids, out: QParams, cell_grid: QParams,
    weight: Array, recurrent_multiplier: Array, multiplier: Array, shift: Array, sigmoid_table: Array,
    tanh_table: Array, weight_zero: Array | None = None,
) -> list[Spec]:  # fmt: skip
    centred = centred_weight(weight, weight_zero)
    shape = shape_of("lstm", projected, hidden, cell, code_spec(weight.shape))
    require_single(*grids, out, cell_grid)
    require_shapes((6,), multiplier=multiplier)
    require_shapes((4,), shift=shift)
    from_input, *kept, from_candidate = multiplier[:4]  # the other two multiply values below 2**31
    hiddens, tables = (grids[1] or out, out), (sigmoid_table, tanh_table)
    require_gates(grids[0], hiddens, centred, from_input, recurrent_multiplier, shift, tables)
    for grid, factor in zip((grids[2] or cell_grid, cell_grid), kept):
        require_fits(shift, (_GATE_BOUND * grid.reach, factor), (_GATE_BOUND**2, from_candidate))
    return [code_spec(shape), code_spec(shape[::2])]


define("int_lstm", int_lstm, infer=_infer, batch_axis=by_sample(0, 1, 2), exact=True, results=2)
