"""The integer GRU: Q3.12 into each sigmoid and tanh, Q0.15 out, and an int16 hidden state.

The first hidden state arrives on a grid of its own, so row 0 of a constant serves the first step, and row 1 the rest.
"""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import (
    Q12,
    Q15,
    code_spec,
    fixed_point,
    require_fits,
    require_shapes,
    require_single,
    round_shift,
)
from minqat.integer.ops.dense import Constants, bias_codes, centred_weight, shape_of
from minqat.integer.ops.elementwise import look_up
from minqat.integer.ops.lstm import Grids, gate_constants, require_gates
from minqat.ops.batch_axis import by_sample
from minqat.ops.dense import exact_product

CARRIED_LIMIT = 2**30  # in Q3.12 steps, of what the reset gate scales. It is far past ±8, since the gate may be small
ONE = 2**15  # in Q0.15


def gru_constants(grids: Grids, weight: Array, weight_grid: QParams, bias: Array, out: QParams) -> Constants:
    hiddens, to_hidden = [grids[1] or out, out], Q15.scale[0] / out.scale.item()
    constants, from_input, gate_shift = gate_constants(grids[0], hiddens, weight, weight_grid)
    multipliers, hidden_shift = fixed_point(
        [*(grid.scale.item() * to_hidden for grid in hiddens), Q15.scale[0] * to_hidden],
        [*(ONE * grid.reach for grid in hiddens), 2 * ONE**2],
    )
    return constants | {
        "bias": bias_codes(bias, Q12.scale),
        "multiplier": np.array([from_input, *multipliers]),
        "shift": np.array([gate_shift, hidden_shift]),
    }


def int_gru(
    projected: Array, hidden: Array | None, *, grids: Grids, out: QParams, weight: Array, recurrent_multiplier: Array,
    bias: Array, multiplier: Array, shift: Array, sigmoid_table: Array, tanh_table: Array,
    weight_zero: Array | None = None,
) -> Array:  # fmt: skip
    (from_input, *kept, from_candidate), (gate_shift, hidden_shift) = multiplier, shift
    weight, width, hiddens = centred_weight(weight, weight_zero), len(bias), []
    h = np.zeros((len(projected), width), np.int64) if hidden is None else grids[1].centred(hidden)
    for step, x in enumerate(grids[0].centred(projected).swapaxes(0, 1)):
        row = min(step, 1)
        given, recurrent = x * from_input, exact_product(h, weight) * recurrent_multiplier[row]
        gates = Q12.place(round_shift((given + recurrent)[:, :-width], gate_shift))
        reset, update = np.split(look_up(sigmoid_table, Q12, gates), 2, -1)
        carried = np.clip(round_shift(recurrent[:, -width:], gate_shift) + bias, -CARRIED_LIMIT, CARRIED_LIMIT)
        entering = Q12.place(round_shift(given[:, -width:], gate_shift) + round_shift(reset * carried, 15))
        total = update * h * kept[row] + (ONE - update) * look_up(tanh_table, Q12, entering) * from_candidate
        hiddens.append(out.place(round_shift(total, hidden_shift)))
        h = out.centred(hiddens[-1])
    return np.stack(hiddens, 1)


def _infer(
    projected: Spec, hidden: Spec | None, *, grids: Grids, out: QParams, weight: Array, recurrent_multiplier: Array,
    bias: Array, multiplier: Array, shift: Array, sigmoid_table: Array, tanh_table: Array,
    weight_zero: Array | None = None,
) -> Spec:  # fmt: skip
    centred, hiddens = centred_weight(weight, weight_zero), (grids[1] or out, out)
    shape = shape_of("gru", projected, hidden, code_spec(weight.shape), code_spec(bias.shape))
    require_single(*grids, out)
    require_shapes((4,), multiplier=multiplier)
    require_shapes((2,), shift=shift)
    from_input, *kept, from_candidate = multiplier
    require_gates(grids[0], hiddens, centred, from_input, recurrent_multiplier, shift, (sigmoid_table, tanh_table))
    for grid, factor in zip(hiddens, kept):
        require_fits(shift, (ONE * grid.reach, factor), (2 * ONE**2, from_candidate))
    return code_spec(shape)


define("int_gru", int_gru, infer=_infer, batch_axis=by_sample(0, 1), exact=True)
