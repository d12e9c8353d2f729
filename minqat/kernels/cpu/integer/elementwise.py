"""Kernels of the integer ops that work value by value. All take the same arguments, so any can follow a product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, interpolate, table_spacing
from minqat.kernels.cpu.instructions import PERMUTED, permutable, permute
from minqat.kernels.cpu.integer.codes import BYTE, as_stored, launches_stored, origin
from minqat.kernels.cpu.integer.requantize import (
    FIELDS,
    NARROW,
    Requantizer,
    group_requantizers,
    read_requantizer,
    requantize,
    shifted,
)
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Codes,
    Items,
    Longs,
    Routine,
    Shorts,
    convert,
    invoke,
    item_size,
    load,
    offset,
    splat,
    store,
)
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.strips import Follower
from minqat.kernels.cpu.take import take
from minqat.kernels.integer_formulas import Whole
from minqat.kernels.primitives import LANES, inline, where
from minqat.kernels.strides import walk_views

_HALF = 2  # the field of a requantizer


@inline
def _sum_of(a: Whole, b: Whole, zeros: Any, factors: Any, requantizer: Requantizer) -> Whole:
    """The zero points are in the requantizer's half. The sum may wrap on its way, since it ends within range."""
    return shifted(a * factors[0] + b * factors[1], requantizer)


@inline
def _product_of(a: Whole, b: Whole, zeros: Any, factors: Any, requantizer: Requantizer) -> Whole:
    return requantize((a - zeros[0]) * (b - zeros[1]), requantizer)


@inline
def _quotient_of(a: Whole, b: Whole, zeros: Any, factors: Any, requantizer: Requantizer) -> Whole:
    return shifted((a - zeros[0]) * factors[0] / where(b == zeros[1], 1, b - zeros[1]), requantizer)


def _define_binary(formula: Callable[..., Any]) -> Kernel:
    @Kernel
    def binary(
        constants: Items, a: Codes, b: Codes, y: Codes, rows: int, size: int, a_row: int, a_step: int, b_row: int,
        b_step: int, y_row: int,
    ) -> None:  # fmt: skip
        """`constants` holds a requantizer, two zero points and two multipliers."""
        requantizer, zeros = read_requantizer(constants, 0), (constants[FIELDS], constants[FIELDS + 1])
        factors = np.int32(constants[FIELDS + 2]), np.int32(constants[FIELDS + 3])
        whole = size & -LANES if a_step and b_step else 0
        for row in range(rows):
            first, second, result = offset(a, row * a_row), offset(b, row * b_row), offset(y, row * y_row)
            for i in range(0, whole, LANES):  # the usual case, with no branch in it
                left, right = convert(load(first, i, LANES), constants), convert(load(second, i, LANES), constants)
                store(result, i, convert(formula(left, right, zeros, factors, requantizer), y), LANES)
            for i in range(whole, size, LANES):
                left = convert(load(first, i, size - i) if a_step else splat(first[0]), constants)
                right = convert(load(second, i, size - i) if b_step else splat(second[0]), constants)
                store(result, i, convert(formula(left, right, zeros, factors, requantizer), y), size - i)

    return binary


_add, _multiply, _divide = map(_define_binary, (_sum_of, _product_of, _quotient_of))


@Kernel
def _look_up(
    table: Shorts, x: Codes, _: int, y: Codes, rows: int, size: int, x_row: int, x_step: int, b_row: int, b_step: int,
    y_row: int,
) -> None:  # fmt: skip
    """`table` points to the entry for 0."""
    for row in range(rows):
        codes, result, done = offset(x, row * x_row), offset(y, row * y_row), 0
        while PERMUTED and item_size(x) == 1 and done + PERMUTED <= size:
            permute(table, offset(codes, done), offset(result, done))
            done += PERMUTED
        while done + 8 <= size:
            for i in range(8):
                result[done + i] = table[codes[done + i]]
            done += 8
        for i in range(done, size):
            result[i] = table[codes[i]]


def whole_table(table: Array, source: QParams) -> Array:
    """An entry for every code, so that the kernel need not interpolate."""
    positions = np.arange(source.qmax - source.qmin + 1)
    return interpolate(table, positions, table_spacing(table, source), np.arange(len(table))[:, None]).astype(CODE)


def _table_routine(
    program: Program,
    x: Array,
    _: Array,
    y: Array,
    *,
    grids: Sequence[QParams],
    out: QParams,
    table: Array,
    **named: Any,
) -> tuple[int, Sequence[Array]]:
    def stored() -> Array:
        whole = whole_table(table, grids[0]) - CODE.type(origin(out, y))
        whole = np.ascontiguousarray(np.pad(whole, [(0, 0), (0, max(0, 256 - whole.shape[1]))]))
        return permutable(whole) if x.dtype == BYTE else whole

    entries = program.once(stored, table, grids[0], out, x.dtype, y.dtype)
    return _look_up.compiled(x.dtype, y.dtype).address, list(entries[:, origin(grids[0], x) - grids[0].qmin :])


def _binary_routine(
    name: str, a: Array, b: Array, y: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> tuple[int, Sequence[Array]]:
    sources, out, ones = [as_stored(grids[0], a), as_stored(grids[-1], b)], as_stored(out, y), np.ones_like(shift)
    factors: Any
    if name == "int_multiply":
        kernel, factors = _multiply, [0, 0]
        requantizers = group_requantizers(out, len(shift), multiplier, shift, grids[0].reach * grids[1].reach)
    elif name == "int_divide":
        kernel, factors, requantizers = _divide, [multiplier, 0], group_requantizers(out, len(shift), ones, shift)
    else:
        kernel, factors, requantizers = _add, [*multiplier, 0][:2], group_requantizers(out, len(shift), ones, shift)
        requantizers[:, _HALF] -= sum(grid.zero_point * factor for grid, factor in zip(sources, factors))
        bound = sum(grid.reach * np.abs(factor) for grid, factor in zip(grids, multiplier)) + (1 << shift) + 2**15
        requantizers = requantizers.astype(np.int32) if (bound < NARROW).all() else requantizers
    own = np.broadcast_arrays(ones, *[grid.zero_point for grid in sources], *factors)[1:]
    constants = np.array(np.column_stack([requantizers, *own]), requantizers.dtype, order="C")
    return kernel.compiled(constants.dtype, a.dtype, b.dtype, y.dtype).address, list(constants)


class Fused(NamedTuple):
    """An op that reads the result of the one before as its first operand."""

    name: str
    attrs: Mapping[str, Any]


def _routine(program: Program, op: Fused, *buffers: Array) -> tuple[int, Sequence[Array]]:
    """The kernel for (a, b, y), and its constants for each group."""
    if op.name == "int_table":
        return _table_routine(program, *buffers, **op.attrs)
    return _binary_routine(op.name, *buffers, **op.attrs)


def follower(program: Program, op: Fused, y: Array, other: Array | None) -> Follower:
    other = y if other is None else other
    routine, (constants,) = _routine(program, op, y, other, y)
    return Follower(routine, program.address(constants), program.address(other))


@Kernel
def _walk(routine: Routine, constants: Longs, arrays: Longs, n0: int, n1: int, rows: int, size: int) -> None:
    """`arrays` has, for each of a, b and y: its address, two strides in bytes and two in values."""
    a, b, y = arrays, offset(arrays, 5), offset(arrays, 10)
    for i0 in range(n0):
        for i1 in range(n1):
            at = a[0] + i0 * a[1] + i1 * a[2], b[0] + i0 * b[1] + i1 * b[2], y[0] + i0 * y[1] + i1 * y[2]
            invoke(routine, (constants, *at, rows, size, a[3], a[4], b[3], b[4], y[3]))


def _launch(name: str, program: Program, *buffers: Array, **attrs: Any) -> None:
    """Each group is one call."""
    arrays = buffers[0], buffers[-2], buffers[-1]
    routine, constants = _routine(program, Fused(name, attrs), *arrays)
    views = [np.broadcast_to(array, arrays[-1].shape) for array in arrays]
    for group, own in enumerate(constants):
        for walk in walk_views(*[view[..., group, :] if constants[1:] else view for view in views], in_runs=True):
            starts, strides = walk[:3], np.array(walk[7:]).reshape(3, 4)
            table = [
                [program.address(np.asarray(start)), *steps[:2] * array.itemsize, *steps[2:]]
                for array, start, steps in zip(arrays, starts, strides)
            ]
            program.add(_walk, routine, program.address(own), np.array(table), *walk[3:7])


for _name in ("int_add", "int_multiply", "int_divide", "int_table"):
    launches(_name)(functools.partial(_launch, _name))


@launches_stored("int_take")
def int_take(program: Program, x: Array, y: Array, *, grids: object, out: QParams, **attrs: Any) -> None:
    take(program, x, y, fill=out.zero_point[0], **attrs)
