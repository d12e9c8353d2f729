"""Kernels that multiply two activations: a stack of matrix products, and attention.

The right factor is centred and packed at each call. The left one is copied a block of rows at a time, as it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.normalize import attention_bounds
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.integer.dense import wide_product
from minqat.kernels.cpu.integer.requantize import NARROW, group_requantizers, read_requantizer, requantize
from minqat.kernels.cpu.integer.softmax import SCORES_AT_ONCE, probabilities, probabilities_room, scoring_table
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Codes,
    Ints,
    Items,
    Longs,
    Routine,
    Shorts,
    absent,
    convert,
    gather,
    invoke,
    item_size,
    lane_numbers,
    load,
    offset,
    pointing,
    read,
    splat,
    store,
    whole_vectors,
)
from minqat.kernels.cpu.matmul import matmul, product_of
from minqat.kernels.cpu.program import Program
from minqat.kernels.primitives import LANES, inline, minimum

_BLOCK = 24  # rows
_RUN = 128  # pairs. So many products of an int16 and a centred byte fit int32


class _Factor(NamedTuple):
    """How a right factor is packed and multiplied. A packed row has `pitch` columns, a whole number of vectors."""

    pack: int
    product: int
    in_runs: int  # whether that product is in int32, and its parts are added up in int64
    packed: int
    starts: int  # what each column's sums start from, which takes the left zero point out
    pitch: int
    zero: int
    left_zero: int


@inline
def _part_of_row(row: Shorts, step: int, places: Any, column: int, left: int) -> Any:
    return convert(load(row, column, left) if step == 1 else gather(row, places), np.int32)


@Kernel
def _pack(
    fields: Longs, b: Shorts, packed: Codes, starts: Codes, b_row: int, b_step: int, depth: int, columns: int
) -> None:
    """Two rows make one of pairs, or stay two in int64. An odd depth gets a row of zeros."""
    factor = read(_Factor, fields, 0)
    for i in range(0, columns, LANES):
        whole, places = convert(splat(0), starts), minimum(lane_numbers() + i, columns - 1) * b_step
        for k in range(0, depth, 2):
            upper = _part_of_row(offset(b, k * b_row), b_step, places, i, columns - i) - factor.zero
            lower = upper & 0
            if k + 1 < depth:
                lower = _part_of_row(offset(b, (k + 1) * b_row), b_step, places, i, columns - i) - factor.zero
            if item_size(packed) == 4:
                store(packed, k // 2 * factor.pitch + i, convert((upper & 0xFFFF) | (lower << 16), packed), LANES)
            else:
                store(packed, k * factor.pitch + i, convert(upper, packed), LANES)
                store(packed, (k + 1) * factor.pitch + i, convert(lower, packed), LANES)
            whole += convert(upper + lower, starts)
        store(starts, i, whole * -factor.left_zero, LANES)


@inline
def _pack_factor(fields: Longs, b: Shorts, b_row: int, b_step: int, depth: int, columns: int) -> None:
    factor = read(_Factor, fields, 0)
    invoke(factor.pack, (fields, b, factor.packed, factor.starts, b_row, b_step, depth, columns))


@Kernel
def _multiply(
    fields: Longs, left: Shorts, left_row: int, c: Items, adds: int, rows: int, columns: int, depth: int
) -> None:
    """c = left @ the factor, or c += that. After a block of `c` there is room for another."""
    factor, pairs, columns = read(_Factor, fields, 0), (depth + 1) // 2, whole_vectors(columns)
    pitch, words = factor.pitch, pointing(left, np.int32)
    initial, initial_row = (c, pitch) if adds else (pointing(factor.starts, c), 0)
    if not factor.in_runs:
        invoke(
            factor.product,
            (words, left_row // 2, 1, factor.packed, pitch, initial, initial_row, c, pitch, rows, columns, pairs),
        )
        return
    part = pointing(offset(c, _BLOCK * pitch), np.int32)
    for k in range(0, pairs, _RUN):
        a, b = (offset(words, k), left_row // 2, 1), (offset(pointing(factor.packed, np.int32), k * pitch), pitch)
        matmul(factor.product, a, b, (absent(part), 0), (part, pitch), rows, columns, min(_RUN, pairs - k))
        for row in range(rows):
            so_far = offset(c, row * pitch) if k else offset(initial, row * initial_row)
            for i in range(0, columns, LANES):
                store(
                    c, row * pitch + i, load(so_far, i, LANES) + convert(load(part, row * pitch + i, LANES), c), LANES
                )


def _factor(
    program: Program, depth: int, columns: int, left_zero: int, right: QParams, sums: Any
) -> tuple[Array, Array]:
    """Its fields, and room for a block of its sums, which have that dtype."""
    in_runs = sums == np.int64 and right.reach < 256
    in_pairs, pitch = in_runs or sums == np.int32, whole_vectors(columns)
    packed, starts = (
        program.scratch((depth + 1, pitch), np.int32 if in_pairs else np.int64),
        program.scratch(pitch, sums),
    )
    product = product_of(np.int32) if in_pairs else wide_product.compiled().address
    routines = _pack.compiled(packed.dtype, sums).address, product, in_runs
    fields = _Factor(*routines, program.address(packed), program.address(starts), pitch, right.zero_point[0], left_zero)
    return np.array(fields), program.scratch((2 * _BLOCK, pitch), sums)


@inline
def _copy_rows(source: Shorts, source_row: int, target: Shorts, target_row: int, rows: int, size: int) -> None:
    for row in range(rows):
        for i in range(0, size, LANES):
            store(target, row * target_row + i, load(source, row * source_row + i, size - i), LANES)


@inline
def _requantize_rows(sums: Items, requantizer: Any, y: Shorts, y_row: int, rows: int, size: int) -> None:
    pitch = whole_vectors(size)
    for row in range(rows):
        for i in range(0, size, LANES):
            store(y, row * y_row + i, requantize(load(sums, row * pitch + i, LANES), requantizer), size - i)


@Kernel
def _stacked(
    multiply: Routine, factor: Longs, sums: Items, requantizer_fields: Items, a: Shorts, b: Shorts, y: Shorts,
    left: Shorts, first: int, last: int, rows: int, depth: int, columns: int,
) -> None:  # fmt: skip
    requantizer, left_row = read_requantizer(requantizer_fields, 0), whole_vectors(depth)
    for matrix in range(first, last):
        _pack_factor(factor, offset(b, matrix * depth * columns), columns, 1, depth, columns)
        for row in range(matrix * rows, (matrix + 1) * rows, _BLOCK):
            count = min(_BLOCK, (matrix + 1) * rows - row)
            _copy_rows(offset(a, row * depth), depth, left, left_row, count, depth)
            invoke(multiply, (factor, left, left_row, sums, 0, count, columns, depth))
            _requantize_rows(sums, requantizer, offset(y, row * columns), columns, count, columns)


@launches_in_shorts("int_matmul")
def stacked_matmul(
    program: Program, a: Array, b: Array, y: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array,
    shift: Array,
) -> None:  # fmt: skip
    count, (depth, columns) = math.prod(b.shape[:-2]), b.shape[-2:]
    bound = depth * grids[0].reach * grids[1].reach if grids[1].reach < 2**15 else NARROW
    requantizer = group_requantizers(out, 1, multiplier, shift, bound)
    multiply = _multiply.compiled(requantizer.dtype).address
    for part in program.parts(count, y.size * depth):
        factor = _factor(program, depth, columns, grids[0].zero_point[0], grids[1], requantizer.dtype)
        left, sizes = program.scratch((_BLOCK, whole_vectors(depth)), np.int16), (y.shape[-2], depth, columns)
        program.add(_stacked, multiply, *factor, requantizer, a, b, y, left, part.start, part.stop, *sizes)


class _Attention(NamedTuple):
    multiply: int
    normalise: int
    heads: int
    queries: int
    keys: int
    depth: int  # of a head
    value_depth: int
    shared: int
    causal: int
    left_row: int
    normalised: int  # rows at a time


@Kernel
def _attention(
    fields: Longs, by_key: Longs, scores: Items, by_value: Longs, mixed: Items, scoring: Longs,
    requantizer_fields: Items, query: Shorts, key: Shorts, value: Shorts, y: Shorts, left: Shorts,
    room: Ints, first: int, last: int,
) -> None:  # fmt: skip
    """For a range of the batch's values' heads. Heads that share their values add up their sums, which is exact."""
    job, requantizer = read(_Attention, fields, 0), read_requantizer(requantizer_fields, 0)
    value_heads, together = (1, job.heads) if job.shared else (job.heads, 1)
    width, value_width, pitch = job.heads * job.depth, value_heads * job.value_depth, read(_Factor, by_key, 0).pitch
    for task in range(first, last):
        sample, value_head = divmod(task, value_heads)
        column = value_head * job.value_depth
        own_values = offset(value, sample * job.keys * value_width + column)
        _pack_factor(by_value, own_values, value_width, 1, job.keys, job.value_depth)
        for start in range(0, job.queries, _BLOCK):
            count, at = min(_BLOCK, job.queries - start), sample * job.queries + start
            most_seen = job.keys - job.queries + start + count if job.causal else job.keys
            for head in range(value_head, value_head + together):
                if together > 1 or not start:
                    _pack_factor(
                        by_key, offset(key, sample * job.keys * width + head * job.depth), 1, width, job.depth, job.keys
                    )
                _copy_rows(offset(query, at * width + head * job.depth), width, left, job.left_row, count, job.depth)
                invoke(job.multiply, (by_key, left, job.left_row, scores, 0, count, most_seen, job.depth))
                least_seen = most_seen - (count - 1) * job.causal
                for row in range(0, count, job.normalised):
                    rows, seen = min(job.normalised, count - row), least_seen + row * job.causal
                    invoke(job.normalise, (scoring, offset(scores, row * pitch), pitch, rows, seen, job.causal, room))
                for row in range(count):
                    seen, own = least_seen + row * job.causal, offset(scores, row * pitch)
                    for i in range(0, most_seen + 1, LANES):
                        store(left, row * job.left_row + i, convert(load(own, i, seen - i), np.int16), LANES)
                invoke(
                    job.multiply,
                    (by_value, left, job.left_row, mixed, head - value_head, count, job.value_depth, most_seen),
                )
            _requantize_rows(
                mixed, requantizer, offset(y, at * value_width + column), value_width, count, job.value_depth
            )


@launches_in_shorts("int_attention")
def attention(
    program: Program, query: Array, key: Array, value: Array, y: Array, *, grids: Sequence[QParams], out: QParams,
    heads: int, causal: bool, shared_value: bool, multiplier: Array, shift: Array, **scoring: Any,
) -> None:  # fmt: skip
    (batch, keys, width), value_heads = key.shape, 1 if shared_value else heads
    depth, value_depth, queries = width // heads, value.shape[2] // value_heads, query.shape[1]
    score_bound, mixed_bound = attention_bounds(grids, depth, keys, heads // value_heads)
    is_narrow = score_bound < NARROW and max(grids[1].reach, grids[2].reach) < 2**15
    requantizer = group_requantizers(out, 1, multiplier, shift, mixed_bound if is_narrow else NARROW)
    multiply, normalise = (kernel.compiled(requantizer.dtype).address for kernel in (_multiply, probabilities))
    left_row, normalised = whole_vectors(max(depth, keys + 1)), max(1, SCORES_AT_ONCE // whole_vectors(keys))
    sizes = heads, queries, keys, depth, value_depth
    job = np.array(_Attention(multiply, normalise, *sizes, shared_value, causal, left_row, normalised))
    for part in program.parts(batch * value_heads, batch * heads * queries * keys * (depth + value_depth + 64)):
        by_key = _factor(program, depth, keys, grids[0].zero_point[0], grids[1], requantizer.dtype)
        by_value = _factor(program, keys, value_depth, 0, grids[2], requantizer.dtype)
        left = program.scratch((_BLOCK, left_row), np.int16)
        buffers = query, key, value, y, left, probabilities_room(program, normalised, whole_vectors(keys))
        constants = scoring_table(**scoring), requantizer
        program.add(_attention, job, *by_key, *by_value, *constants, *buffers, part.start, part.stop)
