"""Kernels of integer layer norm, softmax and attention. A team of lanes takes each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import CODE
from minqat.integer.ops.normalize import EXP_SPACING, EXPONENT_BITS, HIDDEN_CODE, RECIPROCAL_BITS
from minqat.kernels.cuda.elementwise import repeated
from minqat.kernels.cuda.integer.requantize import (
    own_field,
    padded_table,
    requantize,
    requantizer_at,
    requantizer_table,
)
from minqat.kernels.cuda.intrinsics import offset, present, split
from minqat.kernels.cuda.kernel import Ints, Kernel, Longs, LongsOut, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import add_rows, my_row, position, team_maximum, team_sum
from minqat.kernels.integer_formulas import exponent_of, gained, inverse_deviation, look_up, probability
from minqat.kernels.primitives import inline


@Kernel
def _int_layer_norm(
    block: int, x: Shorts, gain: Longs, bias: Longs, requantizers: Longs, y: ShortsOut,
    precision: int, groups: int, rows: int, width: int, team: int,
) -> None:  # fmt: skip
    row, columns, _ = my_row(block, rows, width, team)
    start, group, total, squares = row * width, split(row, groups)[1], 0, 0
    for i in columns:
        total, squares = total + x[start + i], squares + x[start + i] * x[start + i]
    total, requantizer = team_sum(total, team), requantizer_at(requantizers, group)
    inverse = inverse_deviation(total, team_sum(squares, team), width, own_field(requantizer, 0), precision)
    for i in columns:
        spread, at = width * x[start + i] - total, group * width + i
        y[start + i] = requantize(gained(spread, inverse, gain[at], bias[at]), requantizer)


@launches("int_layer_norm")
def layer_norm(
    program: Program, x: DeviceArray, y: DeviceArray, *, grids: Sequence[QParams], out: QParams, gain: Array,
    bias: Array, epsilon: Array, precision: int, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    width = x.shape[-1]
    groups = max(gain.size // width, grids[0].groups, out.groups)
    requantizers = requantizer_table(
        out, by_group(multiplier), by_group(shift), np.full((groups, 1), by_group(epsilon))
    )
    constants = map(program.constant, (np.full((groups, width), gain), np.full((groups, width), bias), requantizers))
    add_rows(program, _int_layer_norm, x.size // width, width, x, *constants, y, precision, groups)


@inline
def _probabilities(scores: LongsOut, y: ShortsOut, columns: Any, seen: int, scoring: Any, team: int) -> None:
    """The softmax, in Q0.15, of a row's first `seen` scores, which are written over."""
    table, multiplier, shift = scoring
    peak, total = -(2**62), 0
    for i in columns:
        peak = max(peak, scores[i]) if i < seen else peak
    peak = team_maximum(peak, team)
    for i in columns:
        exponent = exponent_of(peak - scores[i] if i < seen else 0, multiplier, shift)
        fraction = look_up(table, exponent & (2**EXPONENT_BITS - 1), EXP_SPACING)
        scores[i] = exponential = fraction >> (exponent >> EXPONENT_BITS) if i < seen else 0
        total += exponential
    reciprocal = split(1 << RECIPROCAL_BITS, max(1, team_sum(total, team)))[0]
    for i in columns:
        y[i] = probability(scores[i], reciprocal)


def _scoring(
    program: Program, score_multiplier: Array, score_shift: Array, exp_table: Array
) -> tuple[DeviceArray, int, int]:
    return padded_table(program, exp_table), int(score_multiplier), int(score_shift)


@Kernel
def _int_softmax(
    block: int, x: Shorts, mask: Shorts, scores: LongsOut, y: ShortsOut, table: Ints, multiplier: int, shift: int,
    mask_zero: int, threshold: int, rows: int, width: int, team: int,
) -> None:  # fmt: skip
    row, columns, _ = my_row(block, rows, width, team)
    scores = offset(scores, row * width)
    for i in columns:
        is_hidden = present(mask) and abs(mask[row * width + i] - mask_zero) > threshold
        scores[i] = HIDDEN_CODE if is_hidden else x[row * width + i]
    _probabilities(scores, offset(y, row * width), columns, width, (table, multiplier, shift), team)


@launches("int_softmax")
def softmax(
    program: Program, x: DeviceArray, *buffers: DeviceArray, grids: Sequence[QParams], out: QParams,
    threshold: Any = 0, **scoring: Array,
) -> None:  # fmt: skip
    (*masks, y), width = buffers, x.shape[-1]
    arrays = x, repeated(program, masks[0], x) if masks else None, program.scratch(x.size, np.int64), y
    numbers = *_scoring(program, **scoring), grids[-1].zero_point[0], int(threshold)
    add_rows(program, _int_softmax, x.size // width, width, *arrays, *numbers)


@Kernel
def _int_attend(
    block: int, query: Shorts, key: Shorts, scores: LongsOut, weights: ShortsOut,
    table: Ints, multiplier: int, shift: int, query_zero: int, key_zero: int,
    queries: int, heads: int, depth: int, causal: int, rows: int, keys: int, team: int,
) -> None:  # fmt: skip
    """A row is one head of one query."""
    row, columns, _ = my_row(block, rows, keys, team)
    rest, head = split(row, heads)
    sample, step = split(rest, queries)
    seen, scores = keys - queries + step + 1 if causal else keys, offset(scores, row * keys)
    for i in columns:
        start, score = ((sample * keys + i) * heads + head) * depth, 0
        for k in range(depth if i < seen else 0):
            score += (query[row * depth + k] - query_zero) * (key[start + k] - key_zero)
        scores[i] = score
    _probabilities(scores, offset(weights, row * keys), columns, seen, (table, multiplier, shift), team)


@Kernel
def _int_mix_values(
    block: int, weights: Shorts, value: Shorts, requantizer: Longs, y: ShortsOut,
    value_zero: int, rows: int, queries: int, keys: int, heads: int, width: int, shared_value: int,
) -> None:  # fmt: skip
    """A row is one query. Heads that share their values are added up before they are mixed, which is exact."""
    row, column = split(position(block), width)
    if row < rows:
        first, count = (0, heads) if shared_value else (split(column * heads, width)[0], 1)
        weights = offset(weights, (row * heads + first) * keys)
        value, total = offset(value, split(row, queries)[0] * keys * width + column), 0
        for i in range(keys):
            weight = 0
            for head in range(count):
                weight += weights[head * keys + i]
            total += weight * (value[i * width] - value_zero)
        y[row * width + column] = requantize(total, requantizer)


@launches("int_attention")
def attention(
    program: Program, query: DeviceArray, key: DeviceArray, value: DeviceArray, y: DeviceArray, *,
    grids: Sequence[QParams], out: QParams, heads: int, causal: bool, shared_value: bool, multiplier: Array,
    shift: Array, **scoring: Array,
) -> None:  # fmt: skip
    (batch, queries, width), keys, zeros = query.shape, key.shape[1], [grid.zero_point[0] for grid in grids]
    rows = batch * queries * heads
    scores, weights = program.scratch(rows * keys, np.int64), program.scratch(rows * keys, CODE)
    numbers = zeros[0], zeros[1], queries, heads, width // heads, causal
    add_rows(program, _int_attend, rows, keys, query, key, scores, weights, *_scoring(program, **scoring), *numbers)
    requantizer, sizes = requantizer_table(out, multiplier, shift), (batch * queries, queries, keys, heads, y.shape[2])
    program.spread(
        _int_mix_values, y.size, weights, value, program.constant(requantizer), y, zeros[2], *sizes, shared_value
    )
