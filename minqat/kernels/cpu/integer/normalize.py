"""Kernels of integer layer norm, softmax and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.normalize import EXP_SPACING, EXPONENT_BITS, HIDDEN_CODE, RECIPROCAL_BITS, attention_bounds
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.requantize import FIELDS, NARROW, group_requantizers, read_requantizer, requantize
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Ints,
    Items,
    Longs,
    Routine,
    Shorts,
    convert,
    first,
    gather,
    greatest,
    invoke,
    load,
    offset,
    present,
    splat,
    store,
    total,
)
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.integer_formulas import between, exponent_of, gained, inverse_deviation, probability
from minqat.kernels.primitives import LANES, maximum, where

_BLOCK = 16  # rows that go through each requantizer together, so that their roots and divisions overlap


@Kernel
def _layer_norm(
    x: Shorts, gain: Longs, bias: Longs, epsilon: Longs, requantizers: Longs, y: Shorts, moments: Items,
    inverses: Longs, rows: int, groups: int, width: int, precision: int,
) -> None:  # fmt: skip
    for block in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - block)
        for group in range(groups):
            start, step, requantizer = (
                (block * groups + group) * width,
                groups * width,
                read_requantizer(requantizers, group * FIELDS),
            )
            for row in range(count):
                sums, squares = convert(splat(0), np.int32), convert(splat(0), moments)
                for i in range(0, width, LANES):
                    codes = convert(load(x, start + row * step + i, width - i), np.int32)
                    sums, squares = sums + codes, squares + convert(codes * codes, moments)
                moments[row], moments[_BLOCK + row] = total(sums), total(squares)
            for row in range(count):
                inverses[row] = inverse_deviation(moments[row], moments[_BLOCK + row], width, epsilon[group], precision)
            for i in range(0, width, LANES):
                n = width - i
                gains, biases = load(gain, group * width + i, n), load(bias, group * width + i, n)
                for row in range(count):
                    at = start + row * step + i
                    spread = convert(convert(load(x, at, n), np.int32) * width - moments[row], np.int64)
                    store(y, at, requantize(gained(spread, inverses[row], gains, biases), requantizer), n)


@launches_in_shorts("int_layer_norm")
def layer_norm(
    program: Program, x: Array, y: Array, *, grids: Sequence[QParams], out: QParams, gain: Array, bias: Array,
    epsilon: Array, precision: int, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    width = x.shape[-1]
    groups = max(gain.size // width, grids[0].groups, out.groups)
    constants = np.full((groups, width), gain), np.full((groups, width), bias), np.full(groups, epsilon)
    narrow = width * max(-grids[0].qmin, grids[0].qmax) ** 2 < NARROW
    moments = np.zeros(2 * _BLOCK, np.int32 if narrow else np.int64)
    buffers = group_requantizers(out, groups, multiplier, shift), y, moments, program.scratch(_BLOCK, np.int64)
    program.add(_layer_norm, x, *constants, *buffers, x.size // (groups * width), groups, width, precision)


@Kernel
def _probabilities(scoring: Longs, scores: Items, seen: int) -> None:
    """Turn one row into Q0.15, in place. It is padded to whole vectors, and the padding becomes zeros.

    `scoring` holds the multiplier, the shift, and then each entry of the table beside the rise to the next one.
    """
    peaks, sums = splat(scores[0]), splat(0)
    for i in range(0, seen, LANES):
        peaks = maximum(where(first(seen - i), load(scores, i, LANES), peaks), peaks)
    peak = greatest(peaks)
    for i in range(0, seen, LANES):
        distance = convert(where(first(seen - i), peak - load(scores, i, LANES), 0), np.int64)
        exponent = convert(exponent_of(distance, scoring[0], scoring[1]), np.int32)
        entry = gather(offset(scoring, 2), (exponent & (2**EXPONENT_BITS - 1)) >> EXP_SPACING)
        fraction = between(convert(entry, np.int32), convert(entry >> 32, np.int32), exponent, EXP_SPACING)
        exponential = where(first(seen - i), fraction >> (exponent >> EXPONENT_BITS), 0)
        store(scores, i, convert(exponential, scores), LANES)
        sums += convert(exponential, np.int64)
    reciprocal = (1 << RECIPROCAL_BITS) // total(sums)
    for i in range(0, seen, LANES):
        store(scores, i, convert(probability(convert(load(scores, i, LANES), np.int64), reciprocal), scores), LANES)


def _scoring(score_multiplier: Array, score_shift: Array, exp_table: Array) -> Array:
    return np.array([score_multiplier, score_shift, *(exp_table[0, :-1] + (np.diff(exp_table[0]) << 32))])


def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


@Kernel
def _softmax(
    normalise: Routine, scoring: Longs, x: Shorts, mask: Shorts, y: Shorts, row: Ints, size: int, width: int,
    lowest_seen: int, highest_seen: int,
) -> None:  # fmt: skip
    for start in range(0, size, width):
        for i in range(0, width, LANES):
            scores = convert(load(x, start + i, width - i), np.int32)
            if present(mask):
                flags = convert(load(mask, start + i, width - i), np.int32)
                scores = where((flags < lowest_seen) | (flags > highest_seen), HIDDEN_CODE, scores)
            store(row, i, scores, LANES)
        invoke(normalise, (scoring, row, width))
        for i in range(0, width, LANES):
            store(y, start + i, convert(load(row, i, LANES), np.int16), width - i)


@launches_in_shorts("int_softmax")
def softmax(
    program: Program, x: Array, *buffers: Array, grids: Sequence[QParams], out: QParams, threshold: Any = 0,
    **scoring: Array,
) -> None:  # fmt: skip
    (*masks, y), row = buffers, np.zeros(_padded(x.shape[-1]), np.int32)
    for mask in masks:  # a row of it is read before that row of the result is written
        copy(program, mask, y)
    normalise, seen = _probabilities.compiled(row.dtype).address, grids[-1].zero_point[0] + [-threshold, threshold]
    program.add(_softmax, normalise, _scoring(**scoring), x, y if masks else None, y, row, x.size, x.shape[-1], *seen)


@Kernel
def _attention(
    normalise: Routine, scoring: Longs, requantizer_fields: Longs, zeros: Longs, query: Shorts, key: Shorts,
    value: Shorts, y: Shorts, rows: Items, mixed: Longs, batch: int, heads: int, queries: int, keys: int, padded: int,
    width: int, value_width: int, shared: int, causal: int,
) -> None:  # fmt: skip
    """`rows` has room for one query's scores and weights, and for a sample's keys and values, transposed."""
    scores, weights, by_key, by_value = (
        rows,
        offset(rows, padded),
        offset(rows, 2 * padded),
        offset(rows, (2 + width) * padded),
    )
    depth, value_depth = width // heads, value_width if shared else value_width // heads
    requantizer, nothing = read_requantizer(requantizer_fields, 0), convert(splat(0), rows)
    for sample in range(batch):
        for step in range(keys):
            for k in range(width):
                by_key[k * padded + step] = key[(sample * keys + step) * width + k] - zeros[1]
            for k in range(value_width):
                by_value[k * padded + step] = value[(sample * keys + step) * value_width + k] - zeros[2]
        for step in range(queries):
            at, seen = sample * queries + step, keys - queries + step + 1 if causal else keys
            for head in range(heads):
                for i in range(0, seen, LANES):
                    sums = nothing
                    for k in range(head * depth, (head + 1) * depth):
                        sums += load(by_key, k * padded + i, LANES) * (query[at * width + k] - zeros[0])
                    store(scores, i, sums, LANES)
                invoke(normalise, (scoring, scores, seen))
                # Heads that share their values are added up before they are mixed, which is exact.
                for i in range(0, seen, LANES):
                    earlier = load(weights, i, LANES) if shared and head else nothing
                    store(weights, i, earlier + load(scores, i, LANES), LANES)
                start = 0 if shared else head * value_depth
                for k in range(start, start + value_depth * (not shared or head == heads - 1)):
                    sums = nothing
                    for i in range(0, seen, LANES):
                        sums += load(weights, i, LANES) * load(by_value, k * padded + i, LANES)
                    mixed[k] = total(sums)
            for i in range(0, value_width, LANES):
                store(
                    y, at * value_width + i, requantize(load(mixed, i, value_width - i), requantizer), value_width - i
                )


@launches_in_shorts("int_attention")
def attention(
    program: Program, query: Array, key: Array, value: Array, y: Array, *, grids: Sequence[QParams], out: QParams,
    heads: int, causal: bool, shared_value: bool, multiplier: Array, shift: Array, **scoring: Any,
) -> None:  # fmt: skip
    (batch, keys, width), value_width = key.shape, value.shape[2]
    narrow = max(attention_bounds(grids, width // heads, keys, heads)) < NARROW
    rows = np.zeros((2 + width + value_width, _padded(keys)), np.int32 if narrow else np.int64)
    constants = (
        _scoring(**scoring),
        group_requantizers(out, 1, multiplier, shift),
        np.concatenate([g.zero_point for g in grids]),
    )
    buffers = query, key, value, y, rows, program.scratch(value_width, np.int64)
    sizes = batch, heads, query.shape[1], keys, rows.shape[1], width, value_width, shared_value, causal
    program.add(_attention, _probabilities.compiled(rows.dtype).address, *constants, *buffers, *sizes)
