"""The integer arithmetic of one value, written once for every device: on int64 scalars, or on lanes."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import Q12, table_spacing
from minqat.integer.ops.dense import centred_weight
from minqat.integer.ops.gru import CARRIED_LIMIT
from minqat.integer.ops.lstm import Grids
from minqat.integer.ops.normalize import (
    BIAS_SHIFT,
    EXPONENT_BITS,
    INVERSE_BITS,
    NORMALISED_BITS,
    RECIPROCAL_BITS,
)
from minqat.kernels.primitives import inline, maximum, minimum

Whole: TypeAlias = Any


@inline
def round_shift(total: Whole, shift: Whole) -> Whole:
    return (total + ((1 << shift) >> 1)) >> shift


@inline
def clamp(code: Whole, low: Whole, high: Whole) -> Whole:
    return minimum(maximum(code, low), high)


@inline
def between(below: Whole, rise: Whole, position: Whole, spacing: int) -> Whole:
    """Interpolate from a table's entry, towards the next one, which is `rise` higher."""
    return below + round_shift(rise * (position & ((1 << spacing) - 1)), spacing)


@inline
def inverse_deviation(total: int, squares: int, width: int, epsilon: int, precision: int) -> int:
    """A layer norm's factor for one row, from the sums of its codes and of their squares."""
    variance = ((width * squares - total * total) << 2 * precision) + epsilon
    root = int(math.sqrt(variance))  # a first guess, at most 1 away
    root -= root * root > variance
    root += (root + 1) * (root + 1) <= variance
    return (1 << (INVERSE_BITS + precision)) // root


@inline
def gained(spread: Whole, inverse: int, gain: Whole, bias: Whole) -> Whole:
    """A layer norm's accumulator, for `spread` = width * code - the row's total."""
    return round_shift(spread * inverse, INVERSE_BITS - NORMALISED_BITS) * gain + (bias << BIAS_SHIFT)


@inline
def exponent_of(distance: Whole, multiplier: int, shift: int) -> Whole:
    """Of 1/2, for a score that is `distance` below the peak. It is capped where the exponential is 0 anyway."""
    return minimum(round_shift(distance * multiplier, shift), 31 << EXPONENT_BITS)


@inline
def probability(exponential: Whole, reciprocal: int) -> Whole:
    return minimum(round_shift(exponential * reciprocal, RECIPROCAL_BITS - 15), 2**15 - 1)


@inline
def look_up(table: Any, position: int, spacing: int) -> int:
    """For scalars only. The table has one more entry than it needs."""
    below = np.int64(table[position >> spacing])
    return between(below, table[(position >> spacing) + 1] - below, position, spacing)


@inline
def _squashed(steps: int, table: Any) -> int:
    """The table's spacing comes before its entries."""
    position = clamp(steps, -(2**15), 2**15 - 1) + 2**15
    return look_up(table, position + (1 << table[0]), table[0])


def gru_arrays(
    *, grids: Grids, out: QParams, weight: Array, recurrent_multiplier: Array, bias: Array, multiplier: Array,
    shift: Array, sigmoid_table: Array, tanh_table: Array, weight_zero: Array | None = None,
) -> list[Array]:  # fmt: skip
    """The constants of `gru_code`. Its scalars have a row for the first step, and one for the rest."""
    from_input, *kept, from_candidate = multiplier
    shared = grids[0].zero_point[0], from_input, from_candidate, *shift, out.zero_point[0], out.lows[0], out.qmax
    scalars = np.array([[grid.zero_point[0], factor, *shared] for grid, factor in zip((grids[1] or out, out), kept)])
    tables = [np.array([table_spacing(table, Q12), *table[0], 0], np.int32) for table in (sigmoid_table, tanh_table)]
    centred = centred_weight(weight, weight_zero).astype(np.int32)
    return [*map(np.ascontiguousarray, (centred, recurrent_multiplier, bias)), scalars, *tables]


GRU_SCALARS = 10


@inline
def gru_code(
    projected: Any, previous: Any, has_previous: bool, weight: Any, recurrent: Any, bias: Any, scalars: Any,
    tables: Any, unit: int, width: int,
) -> int:  # fmt: skip
    """One unit's next hidden code, from pointers to one step's values and constants."""
    hidden_zero, kept, input_zero, from_input, from_candidate = (
        scalars[0],
        scalars[1],
        scalars[2],
        scalars[3],
        scalars[4],
    )
    reset_at, update_at, candidate_at, shift = unit, width + unit, 2 * width + unit, scalars[5]
    to_reset = to_update = to_candidate = 0
    for k in range(width if has_previous else 0):
        h = previous[k] - hidden_zero
        to_reset, to_update = to_reset + h * weight[reset_at * width + k], to_update + h * weight[update_at * width + k]
        to_candidate += h * weight[candidate_at * width + k]
    to_reset = (projected[reset_at] - input_zero) * from_input + to_reset * recurrent[reset_at]
    to_update = (projected[update_at] - input_zero) * from_input + to_update * recurrent[update_at]
    reset, update = (
        _squashed(round_shift(to_reset, shift), tables[0]),
        _squashed(round_shift(to_update, shift), tables[0]),
    )
    carried = clamp(
        round_shift(to_candidate * recurrent[candidate_at], shift) + bias[unit], -CARRIED_LIMIT, CARRIED_LIMIT
    )
    given = round_shift((projected[candidate_at] - input_zero) * from_input, shift)
    total = (2**15 - update) * _squashed(given + round_shift(reset * carried, 15), tables[1]) * from_candidate
    total += update * (previous[unit] - hidden_zero) * kept if has_previous else 0
    return clamp(round_shift(total, scalars[6]) + scalars[7], scalars[8], scalars[9])
