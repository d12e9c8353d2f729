"""Kernels of the integer ops that sum products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import CODE
from minqat.integer.ops.dense import accumulator_bound, centred_weight, embedding_table
from minqat.kernels.cpu.dense import panel_width, table_layout
from minqat.kernels.cpu.integer.requantize import (
    NARROW,
    group_requantizers,
    load_requantizers,
    read_requantizer,
    requantize,
    requantizer_table,
    shifted,
)
from minqat.kernels.cpu.lanes import (
    Ints,
    Items,
    Longs,
    Routine,
    Shorts,
    absent,
    convert,
    invoke,
    load,
    offset,
    splat,
    store,
)
from minqat.kernels.cpu.matmul import product_of
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Kernel, Program, Scratch, launches
from minqat.kernels.primitives import LANES, inline

_BLOCK = 48  # rows whose sums are rescaled while they are still in cache
_LEAST_RUN = 16  # pairs. Shorter sums in int32 do not repay widening them


@Kernel
def _wide_product(
    a: Shorts, a_row: int, a_step: int, b: Longs, b_row: int, initial: Longs, initial_row: int, c: Longs, c_row: int,
    rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """The matrix product for sums that could overflow int32. Distances in `a` count pairs, as in the other."""
    for row in range(rows):
        for i in range(0, columns, LANES):
            sums = load(initial, row * initial_row + i, columns - i)
            for k in range(2 * depth):
                sums += load(b, k * b_row + i, columns - i) * a[2 * row * a_row + k]
            store(c, row * c_row + i, sums, columns - i)


def packed_weight(centred: Array, wide: bool) -> tuple[int, Array]:
    """The product routine, and (..., outputs, inputs) as it reads them: transposed, with an even count of inputs."""
    even = np.pad(centred, [(0, 0)] * (centred.ndim - 1) + [(0, centred.shape[-1] % 2)])
    if wide:
        return _wide_product.compiled().address, np.ascontiguousarray(even.swapaxes(-1, -2), np.int64)
    pairs = np.ascontiguousarray(even, np.int16).view(np.int32)
    return product_of(np.int32), np.ascontiguousarray(pairs.swapaxes(-1, -2))


def needs_int64(centred: Array, bound: Array) -> bool:
    return bool(bound.max() >= NARROW or np.abs(centred).max() >= 2**15)


def in_pairs(program: Program, x: Array) -> Array:
    """`x` with an even count of values in each row."""
    if x.shape[-1] % 2 == 0:
        return x
    even = np.zeros((*x.shape[:-1], x.shape[-1] + 1), CODE)
    copy(program, x, even[..., :-1])
    return even


@inline
def _requantize_block(
    sums: Items, requantizers: Items, y: Shorts, count: int, group: int, groups: int, width: int
) -> None:
    for i in range(0, width, LANES):
        n = width - i
        requantizer = load_requantizers(requantizers, group * width + i, groups * width, n)
        for row in range(count):
            store(y, (row * groups + group) * width + i, requantize(load(sums, row * width + i, n), requantizer), n)


@Kernel
def _linear(
    product: Routine, x: Shorts, y: Shorts, rows: int, weight: Items, bias: Items, requantizers: Items, sums: Items,
    groups: int, pairs: int, width: int, panel: int, depth: int,
) -> None:  # fmt: skip
    """The weight is (groups, width / panel, depth, panel)."""
    for start in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - start)
        for group in range(groups):
            a = offset(x, 2 * (start * groups + group) * pairs)
            for column in range(0, width, panel):
                b, initial = offset(weight, (group * width + column) * depth), offset(bias, group * width + column)
                c = offset(sums, column)
                invoke(product, (a, groups * pairs, 1, b, panel, initial, 0, c, width, count, panel, pairs))
            _requantize_block(sums, requantizers, offset(y, start * groups * width), count, group, groups, width)


@Kernel
def _long_linear(
    product: Routine, x: Shorts, y: Shorts, rows: int, weight: Ints, bias: Longs, requantizers: Longs, sums: Longs,
    groups: int, pairs: int, width: int, panel: int, part: Ints, run: int,
) -> None:  # fmt: skip
    """The same for sums past int32, as of 16-bit codes. They are made of `run` pairs at a time, which do fit it."""
    for start in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - start)
        for group in range(groups):
            for column in range(0, width, panel):
                for k in range(0, pairs, run):
                    a = offset(x, 2 * ((start * groups + group) * pairs + k))
                    b, depth = offset(weight, (group * width + column) * pairs + k * panel), min(run, pairs - k)
                    invoke(product, (a, groups * pairs, 1, b, panel, absent(part), 0, part, panel, count, panel, depth))
                    for row in range(count):
                        total = offset(sums, row * width + column)
                        so_far = total if k else offset(bias, group * width + column)
                        for i in range(0, panel, LANES):
                            n = panel - i
                            store(total, i, load(so_far, i, n) + convert(load(part, row * panel + i, n), np.int64), n)
            _requantize_block(sums, requantizers, offset(y, start * groups * width), count, group, groups, width)


def linear_calls(
    program: Program, *, grids: Sequence[QParams], out: QParams, weight: Array, multiplier: Array, shift: Array,
    bias: Array | None = None, weight_zero: Array | None = None,
) -> Callable[[Array | Scratch, Array, int], None]:  # fmt: skip
    """A function that adds the layer's call on (x in pairs, y, rows). All such calls share one packed weight."""
    centred, (width, inputs) = centred_weight(weight, weight_zero), weight.shape[-2:]
    bound, panel = accumulator_bound(grids[0], centred, bias), panel_width(weight.shape)
    requantizers = requantizer_table(out, multiplier, shift, NARROW if needs_int64(centred, bound) else bound)
    run = (NARROW - 1) // (2 * max(-grids[0].qmin, grids[0].qmax) * max(1, int(np.abs(centred).max())))
    is_wide = requantizers.dtype == np.int64
    in_runs = is_wide and min(run, inputs) >= _LEAST_RUN and np.abs(centred).max() < 2**15
    product, packed = packed_weight(centred.reshape(-1, panel, inputs), is_wide and not in_runs)
    # The zero point moves into the bias. A sum may wrap on its way, since it ends within range.
    start = ((0 if bias is None else bias) - by_group(grids[0].zero_point) * centred.sum(-1)).astype(requantizers.dtype)
    sizes = math.prod(weight.shape[:-2]), (inputs + 1) // 2, width, panel
    constants = packed, start, requantizers, program.scratch(_BLOCK * width, 8), *sizes
    kernel, last = (_long_linear, (program.scratch(_BLOCK * panel), run)) if in_runs else (_linear, packed.shape[1:2])
    return lambda x, y, rows: program.add(kernel, product, x, y, rows, *constants, *last)


@launches("int_linear")
def linear(program: Program, x: Array, y: Array, **constants: Any) -> None:
    linear_calls(program, **constants)(in_pairs(program, x), y, y.size // math.prod(constants["weight"].shape[:-1]))


@Kernel
def _embedding(indices: Ints, table: Shorts, y: Shorts, edges: Ints, rows: int, columns: int, width: int) -> None:
    for row in range(rows):
        for column in range(columns):
            at = row * columns + column
            entry = edges[column] + indices[at]
            entry = entry if edges[column] <= entry < edges[column + 1] else 0
            for i in range(0, width, LANES):
                store(y, at * width + i, load(table, entry * width + i, width - i), width - i)


@launches("int_embedding")
def embedding(
    program: Program, indices: Array, y: Array, *, grids: object, sizes: tuple[int, ...], **constants: Any
) -> None:
    table = np.ascontiguousarray(embedding_table(**constants))
    program.add(_embedding, indices, table, y, *table_layout(indices, sizes), table.shape[1])


@Kernel
def _mix(
    requantizer_fields: Longs, a: Shorts, a_zero: int, factors: Longs, b: Shorts, b_zeros: Longs, y: Shorts,
    count: int, a_each: int, rows: int, depth: int, width: int,
) -> None:  # fmt: skip
    """A stack of products of two activations, where term k of each sum has a multiplier and a zero point of its own."""
    requantizer = read_requantizer(requantizer_fields, 0)
    for matrix in range(count):
        for row in range(rows):
            left = offset(a, matrix * a_each + row * depth)
            for i in range(0, width, LANES):
                sums = splat(0)
                for k in range(depth):
                    right = convert(load(b, (matrix * depth + k) * width + i, width - i), np.int64) - b_zeros[k]
                    sums += right * ((left[k] - a_zero) * factors[k])
                store(y, (matrix * rows + row) * width + i, shifted(sums, requantizer), width - i)


def _launch_mix(
    program: Program, a: Array, a_zero: int, a_each: int, b: Array, y: Array,
    *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array,
) -> None:  # fmt: skip
    count, (depth, width) = math.prod(b.shape[:-2]), b.shape[-2:]
    factors, zeros = (np.full(depth, each, np.int64) for each in (multiplier, grids[-1].zero_point))
    requantizer = group_requantizers(out, 1, np.array(1), shift)
    program.add(
        _mix, requantizer, a, a_zero, factors, b, zeros, y, count, a_each, y.size // (count * width), depth, width
    )


@launches("int_weighted_sum")
def weighted_sum(program: Program, weights: Array, values: Array, y: Array, **constants: Any) -> None:
    _launch_mix(program, weights, constants["grids"][0].zero_point[0], weights.shape[-1], values, y, **constants)


@launches("int_matmul")
def matmul(program: Program, a: Array, b: Array, y: Array, **constants: Any) -> None:
    _launch_mix(program, a, constants["grids"][0].zero_point[0], math.prod(a.shape[-2:]), b, y, **constants)


@launches("int_sum")
def sum_over(program: Program, x: Array, y: Array, *, axis: int, **constants: Any) -> None:
    terms = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    _launch_mix(program, np.ones(x.shape[axis], CODE), 0, 0, terms, y, **constants)
