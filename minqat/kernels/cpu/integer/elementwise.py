"""Kernels of the integer ops that work value by value. Each group of an op is one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, interpolate, table_spacing
from minqat.kernels.cpu.integer.requantize import (
    FIELDS,
    NARROW,
    Requantizer,
    group_requantizers,
    read_requantizer,
    requantize,
    shifted,
)
from minqat.kernels.cpu.lanes import Items, Shorts, convert, load, offset, splat, store
from minqat.kernels.cpu.program import Kernel, Program, launches
from minqat.kernels.cpu.tiles import PERMUTED, permute
from minqat.kernels.integer_formulas import Whole
from minqat.kernels.primitives import LANES, inline, where
from minqat.kernels.strides import walk_views


@inline
def _sum_of(a: Whole, b: Whole, factors: Any, requantizer: Requantizer) -> Whole:
    return shifted(a * factors[0] + b * factors[1], requantizer)


@inline
def _product_of(a: Whole, b: Whole, factors: Any, requantizer: Requantizer) -> Whole:
    return requantize(a * b, requantizer)


@inline
def _quotient_of(a: Whole, b: Whole, factors: Any, requantizer: Requantizer) -> Whole:
    return shifted(a * factors[0] / where(b == 0, 1, b), requantizer)


def _define_binary(formula: Callable[..., Any]) -> Kernel:
    @Kernel
    def binary(
        constants: Items, a: Shorts, b: Shorts, y: Shorts, n0: int, n1: int, n2: int, size: int,
        a0: int, a1: int, a2: int, a_step: int, b0: int, b1: int, b2: int, b_step: int,
        y0: int, y1: int, y2: int, y_step: int,
    ) -> None:  # fmt: skip
        """`constants` holds a requantizer, two zero points and two multipliers."""
        requantizer, a_zero, b_zero = read_requantizer(constants, 0), constants[FIELDS], constants[FIELDS + 1]
        factors = constants[FIELDS + 2], constants[FIELDS + 3]
        for i0 in range(n0):
            for i1 in range(n1):
                for i2 in range(n2):
                    a_at, b_at = i0 * a0 + i1 * a1 + i2 * a2, i0 * b0 + i1 * b1 + i2 * b2
                    for i in range(0, size, LANES):
                        left = convert(load(a, a_at + i, size - i) if a_step else splat(a[a_at]), constants)
                        right = convert(load(b, b_at + i, size - i) if b_step else splat(b[b_at]), constants)
                        codes = formula(left - a_zero, right - b_zero, factors, requantizer)
                        store(y, i0 * y0 + i1 * y1 + i2 * y2 + i, codes, size - i)

    return binary


_add, _multiply, _divide = map(_define_binary, (_sum_of, _product_of, _quotient_of))


def _group_walks(groups: int, *arrays: Array) -> Iterator[tuple[int, list[Any]]]:
    for group in range(groups):
        views = [np.broadcast_to(array, arrays[-1].shape) for array in arrays]
        for walk in walk_views(*[view[..., group, :] if groups > 1 else view for view in views], in_runs=True):
            yield group, walk


def _launch(
    program: Program, kernel: Kernel, requantizers: Array, grids: Sequence[QParams], factors: Any, *arrays: Array
) -> None:
    own = np.broadcast_arrays(requantizers[:, 0], grids[0].zero_point, grids[-1].zero_point, *factors)[1:]
    constants = np.array(np.column_stack([requantizers, *own]), requantizers.dtype, order="C")
    for group, walk in _group_walks(len(requantizers), *arrays):
        program.add(kernel, constants[group], *walk)


@launches("int_add")
def add(
    program: Program, *buffers: Array, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    *terms, y = buffers
    requantizers = group_requantizers(out, len(shift), np.ones_like(shift), shift)
    bound = sum(grid.reach * np.abs(factor) for grid, factor in zip(grids, multiplier)) + (1 << shift) + 2**15
    requantizers = requantizers.astype(np.int32) if (bound < NARROW).all() else requantizers
    _launch(program, _add, requantizers, grids, [*multiplier, 0][:2], terms[0], terms[-1], y)


@launches("int_multiply")
def multiply(
    program: Program, *buffers: Array, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    requantizers = group_requantizers(out, len(shift), multiplier, shift, grids[0].reach * grids[1].reach)
    _launch(program, _multiply, requantizers, grids, [0, 0], *buffers)


@launches("int_divide")
def divide(
    program: Program, *buffers: Array, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    requantizers = group_requantizers(out, len(shift), np.ones_like(shift), shift)
    _launch(program, _divide, requantizers, grids, [multiplier, 0], *buffers)


@Kernel
def _look_up(table: Shorts, qmin: int, entries: int, x: Shorts, y: Shorts, rows: int, groups: int, width: int) -> None:
    for row in range(rows):
        for group in range(groups):
            own, at = offset(table, group * entries), (row * groups + group) * width
            stop = at + width
            while PERMUTED and entries == 256 and at + PERMUTED <= stop:
                permute(own, qmin, offset(x, at), offset(y, at))
                at += PERMUTED
            for i in range(at, stop):
                y[i] = own[x[i] - qmin]


def whole_table(table: Array, source: QParams) -> Array:
    """An entry for every code, so that the kernel need not interpolate."""
    positions = np.arange(source.qmax - source.qmin + 1)
    return interpolate(table, positions, table_spacing(table, source), np.arange(len(table))[:, None]).astype(CODE)


@launches("int_table")
def look_up(
    program: Program, x: Array, y: Array, *, grids: Sequence[QParams], out: QParams, table: Array, **named: Any
) -> None:
    whole = whole_table(table, grids[0])
    whole = np.ascontiguousarray(np.pad(whole, [(0, 0), (0, max(0, 256 - whole.shape[1]))]))
    width = x.shape[-1] if len(table) > 1 else x.size
    program.add(_look_up, whole, grids[0].qmin, whole.shape[1], x, y, x.size // width // len(table), len(table), width)
