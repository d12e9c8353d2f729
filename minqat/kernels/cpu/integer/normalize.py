"""The kernels of integer layer norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.normalize import (
    BIAS_SHIFT,
    INVERSE_BITS,
    NORMALISED_BITS,
    norm_bound,
)
from minqat.kernels.cpu.integer.codes import launches_stored
from minqat.kernels.cpu.integer.requantize import (
    FIELDS,
    NARROW,
    group_requantizers,
    placed,
    read_requantizer,
    requantize,
)
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Codes,
    Doubles,
    Items,
    Longs,
    convert,
    invoke,
    load,
    offset,
    pointing,
    read,
    splat,
    store,
    total,
)
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import gained, inverse_deviation
from minqat.kernels.primitives import LANES, fma, round_down

_BLOCK = 16  # rows that go through each step together, so that their roots and divisions overlap
_EXACT = 2.0**53  # float64 holds every whole number below this
_TO_NORMALISED = 2.0 ** (NORMALISED_BITS - INVERSE_BITS)
_LOW_BITS = 20


class _Norm(NamedTuple):
    finish: int  # (fields, constants, x, y, the rows' totals and inverse deviations, rows)
    groups: int
    width: int
    precision: int
    constants: int  # how many words of them each group has


@Kernel
def _layer_norm(
    fields: Longs, constants: Longs, epsilon: Longs, x: Codes, y: Codes, moments: Items, by_row: Longs, first: int,
    last: int,
) -> None:  # fmt: skip
    norm = read(_Norm, fields, 0)
    width, step = norm.width, norm.groups * norm.width
    for block in range(first, last, _BLOCK):
        count = min(_BLOCK, last - block)
        for group in range(norm.groups):
            start = block * step + group * width
            for row in range(count):
                sums, squares = convert(splat(0), np.int32), convert(splat(0), moments)
                for i in range(0, width, LANES):
                    codes = convert(load(x, start + row * step + i, width - i), np.int32)
                    sums, squares = sums + codes, squares + convert(codes * codes, moments)
                by_row[row], moments[row] = total(sums), total(squares)
            for row in range(count):
                by_row[_BLOCK + row] = inverse_deviation(
                    by_row[row], moments[row], width, epsilon[group], norm.precision
                )
            own = offset(constants, group * norm.constants)
            invoke(norm.finish, (fields, own, offset(x, start), offset(y, start), by_row, count))


@Kernel
def _finish_norm(fields: Longs, constants: Longs, x: Codes, y: Codes, by_row: Longs, count: int) -> None:
    """The constants are a requantizer, the gains and the biases."""
    norm, requantizer, gain = read(_Norm, fields, 0), read_requantizer(constants, 0), offset(constants, FIELDS)
    for i in range(0, norm.width, LANES):
        n = norm.width - i
        gains, biases = load(gain, i, n), load(gain, norm.width + i, n)
        for row in range(count):
            at = row * norm.groups * norm.width + i
            spread = convert(convert(load(x, at, n), np.int32) * norm.width - by_row[row], np.int64)
            codes = requantize(gained(spread, by_row[_BLOCK + row], gains, biases), requantizer)
            store(y, at, convert(codes, y), n)


@Kernel
def _finish_norm_in_doubles(fields: Longs, constants: Doubles, x: Codes, y: Codes, by_row: Longs, count: int) -> None:
    """The same bits, several times as fast as in int64. See `_in_doubles` for the constants."""
    norm, low, high, low_unit = read(_Norm, fields, 0), int(constants[0]), int(constants[1]), constants[2]
    width, lines, reals = norm.width, offset(constants, 3), pointing(by_row, np.float64)
    for row in range(count):
        reals[row], reals[_BLOCK + row] = -by_row[row], by_row[_BLOCK + row] * _TO_NORMALISED
    for i in range(0, width, LANES):
        n = width - i
        slope, intercept = load(lines, i, n), load(lines, width + i, n)
        for row in range(count):
            at = row * norm.groups * width + i
            spread = fma(convert(convert(load(x, at, n), np.int32), np.float64), width, reals[row])
            normalised = round_down(fma(spread, reals[_BLOCK + row], 0.5))
            steps = fma(normalised, slope, intercept)
            if low_unit:
                carried = round_down(fma(normalised, load(lines, 2 * width + i, n), load(lines, 3 * width + i, n)))
                steps = fma(carried, low_unit, steps)
            # Cutting towards zero is rounding down for all that is not clamped anyway.
            store(y, at, convert(placed(convert(steps, np.int32) + low, low, high), y), n)


def _in_doubles(gain: Array, bias: Array, multiplier: Array, shift: Array, out: QParams) -> Array | None:
    """For each group: its lowest and highest code, and the line from a normalised value to the steps above the lowest.

    A line that has too many digits is split: its lowest bits make a second one, whose whole part is worth `low_unit`.
    None if float64 could still lose a digit.
    """
    groups, width = gain.shape
    multiplier, shift, lows, above = (
        np.full(groups, each)[:, None] for each in (multiplier, shift, out.lows, out.zero_point - out.lows)
    )
    most = norm_bound(width, gain, bias) * np.abs(multiplier) + np.ldexp(above + 1.0, shift)
    split = _LOW_BITS * (most.max() >= _EXACT / 2)
    # spread * inverse is at most 2 sqrt(width) 2**INVERSE_BITS.
    fits = 4 * math.sqrt(width) * 2**INVERSE_BITS <= _EXACT and most.max() < 2.0**62
    if not fits or np.ldexp(most, -shift).max() >= 2**30 or shift.min() < split:
        return None
    lines = [gain * multiplier, (bias << BIAS_SHIFT) * multiplier + ((1 << shift) >> 1) + (above << shift)]
    unit, ends = np.ldexp(1.0, split - shift), (lows, np.full_like(lows, out.qmax))
    highs, rests = [(line >> split) * unit for line in lines], [line % 2**split / 2**split for line in lines]
    return np.hstack([*ends, unit * bool(split), *highs, *rests])


@launches_stored("int_layer_norm")
def layer_norm(
    program: Program, x: Array, y: Array, *, grids: Sequence[QParams], out: QParams, gain: Array, bias: Array,
    epsilon: Array, precision: int, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    width = x.shape[-1]
    groups = max(gain.size // width, grids[0].groups, out.groups)
    gain, bias = np.full((groups, width), gain), np.full((groups, width), bias)
    finish, constants = _finish_norm_in_doubles, _in_doubles(gain, bias, multiplier, shift, out)
    if constants is None:
        finish, constants = _finish_norm, np.hstack([group_requantizers(out, groups, multiplier, shift), gain, bias])
    norm = _Norm(finish.compiled(x.dtype, y.dtype).address, groups, width, precision, constants.shape[1])
    moments = np.int32 if width * max(-grids[0].qmin, grids[0].qmax) ** 2 < NARROW else np.int64
    for part in program.parts(x.size // (groups * width), 64 * x.size):
        buffers = x, y, program.scratch(_BLOCK, moments), program.scratch(2 * _BLOCK, np.int64)
        tables = np.array(norm), np.ascontiguousarray(constants), np.full(groups, epsilon)
        program.add(_layer_norm, *tables, *buffers, part.start, part.stop)
