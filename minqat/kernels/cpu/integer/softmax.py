"""The kernel of integer softmax, and the part of it that attention shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.normalize import EXP_SPACING, EXPONENT_BITS, HIDDEN_CODE, RECIPROCAL_BITS
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.requantize import long_product, rounded
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Ints,
    Items,
    Longs,
    Routine,
    Shorts,
    convert,
    first,
    greatest,
    invoke,
    load,
    offset,
    pointing,
    present,
    splat,
    store,
    total,
    whole_vectors,
)
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import between
from minqat.kernels.primitives import LANES, maximum, minimum, where

SCORES_AT_ONCE = 512  # which, with their room, stay in the first cache
_SUMMED = 64 * LANES  # exponentials, whose sum in each lane fits int32
_VANISHED = 31 << EXPONENT_BITS  # an exponent whose exponential is 0


@Kernel
def probabilities(scoring: Longs, scores: Items, pitch: int, rows: int, seen: int, causal: int, room: Ints) -> None:
    """Turn rows into Q0.15 in place, with zeros up to a whole vector. If `causal`, each sees one more than the last.

    Each step goes through all rows, so that the waits of one overlap with the next one's work.
    """
    multiplier, shift, table, size = scoring[0], scoring[1], offset(scoring, 2), rows * pitch
    exponents, entries, reciprocals = room, pointing(offset(room, size), np.int64), offset(room, 3 * size)
    for row in range(rows):
        own, count = offset(scores, row * pitch), seen + row * causal
        peaks, last = splat(own[0]), (count - 1) & -LANES
        store(own, last, where(first(count - last), load(own, last, LANES), peaks), LANES)
        for i in range(0, count, LANES):
            peaks = maximum(load(own, i, LANES), peaks)
        peak = greatest(peaks)
        for i in range(0, count, LANES):
            exponent = rounded(long_product(peak - load(own, i, LANES), multiplier), shift)
            store(exponents, row * pitch + i, minimum(exponent, _VANISHED), LANES)
        store(
            exponents,
            row * pitch + last,
            where(first(count - last), load(exponents, row * pitch + last, LANES), _VANISHED),
            LANES,
        )
    for row in range(rows):
        indices, found = offset(pointing(exponents, np.uint8), 4 * row * pitch + 1), offset(entries, row * pitch)
        for i in range(0, seen + row * causal, LANES):
            for lane in range(LANES):  # the second byte of an exponent is the top of its fraction
                found[i + lane] = table[indices[4 * (i + lane)]]
    for row in range(rows):
        whole, stop = 0, row * pitch + seen + row * causal
        for block in range(row * pitch, stop, _SUMMED):
            sums = convert(splat(0), np.int32)
            for i in range(block, min(stop, block + _SUMMED), LANES):
                exponent, entry = load(exponents, i, LANES), load(entries, i, LANES)
                fraction = between(convert(entry, np.int32), convert(entry >> 32, np.int32), exponent, EXP_SPACING)
                exponential = fraction >> (exponent >> EXPONENT_BITS)
                store(exponents, i, exponential, LANES)
                sums += exponential
            whole += total(convert(sums, np.int64))
        reciprocals[row] = -((1 << RECIPROCAL_BITS) // whole)  # 2**31 is one, and only -2**31 fits int32
    for row in range(rows):
        for i in range(row * pitch, row * pitch + seen + row * causal, LANES):
            share = rounded(long_product(0 - load(exponents, i, LANES), reciprocals[row]), RECIPROCAL_BITS - 15)
            store(scores, i, convert(minimum(share, 2**15 - 1), scores), LANES)


def probabilities_room(program: Program, rows: int, pitch: int) -> Array:
    return program.scratch(rows * (3 * pitch + 1), np.int32)


def scoring_table(score_multiplier: Array, score_shift: Array, exp_table: Array) -> Array:
    """The multiplier, the shift, and then each entry of the table beside the rise to the next one."""
    return np.array([score_multiplier, score_shift, *(exp_table[0, :-1] + (np.diff(exp_table[0]) << 32))])


@Kernel
def _softmax(
    normalise: Routine, scoring: Longs, x: Shorts, mask: Shorts, y: Shorts, scores: Ints, room: Ints, first: int,
    last: int, block: int, width: int, lowest_seen: int, highest_seen: int,
) -> None:  # fmt: skip
    pitch = whole_vectors(width)
    for start in range(first, last, block):
        rows = min(block, last - start)
        for row in range(rows):
            for i in range(0, width, LANES):
                codes = convert(load(x, (start + row) * width + i, width - i), np.int32)
                if present(mask):
                    flags = convert(load(mask, (start + row) * width + i, width - i), np.int32)
                    codes = where((flags < lowest_seen) | (flags > highest_seen), HIDDEN_CODE, codes)
                store(scores, row * pitch + i, codes, LANES)
        invoke(normalise, (scoring, scores, pitch, rows, width, 0, room))
        for row in range(rows):
            for i in range(0, width, LANES):
                store(y, (start + row) * width + i, convert(load(scores, row * pitch + i, LANES), np.int16), width - i)


@launches_in_shorts("int_softmax")
def softmax(
    program: Program, x: Array, *buffers: Array, grids: Sequence[QParams], out: QParams, threshold: Any = 0,
    **scoring: Array,
) -> None:  # fmt: skip
    (*masks, y), width = buffers, x.shape[-1]
    for mask in masks:  # a row of it is read before that row of the result is written
        copy(program, mask, y)
    normalise, seen = probabilities.compiled(np.int32).address, grids[-1].zero_point[0] + [-threshold, threshold]
    block, pitch = max(1, SCORES_AT_ONCE // whole_vectors(width)), whole_vectors(width)
    for part in program.parts(x.size // width, 64 * x.size):
        rooms = program.scratch((block, pitch), np.int32), probabilities_room(program, block, pitch)
        arrays = scoring_table(**scoring), x, y if masks else None, y, *rooms
        program.add(_softmax, normalise, *arrays, part.start, part.stop, block, width, *seen)
