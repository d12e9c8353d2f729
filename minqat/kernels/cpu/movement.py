"""One strided copy, which serves every op that moves values, and the sum."""

from __future__ import annotations

import itertools

import numpy as np

from minqat.core.op import Array
from minqat.kernels import strides
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Items, load, offset, splat, store, total
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.tiles import SQUARE, transpose_square
from minqat.kernels.formulas import ZERO, F
from minqat.kernels.primitives import LANES


@Kernel
def _copy(
    x: Items, y: Items, n0: int, n1: int, n2: int, size: int,
    x0: int, x1: int, x2: int, x_step: int, y0: int, y1: int, y2: int, y_step: int,
) -> None:  # fmt: skip
    rows = n2 - n2 % SQUARE if x2 == y_step == 1 < x_step else 0  # of a transpose, which goes square by square
    columns = size - size % SQUARE
    for i0 in range(n0):
        for i1 in range(n1):
            source, target = offset(x, i0 * x0 + i1 * x1), offset(y, i0 * y0 + i1 * y1)
            for i2 in range(0, rows, SQUARE):
                for i in range(0, columns, SQUARE):
                    transpose_square(offset(source, i * x_step + i2), x_step, offset(target, i2 * y2 + i), y2)
                for i in range(columns, size):
                    for row in range(i2, i2 + SQUARE):
                        target[row * y2 + i] = source[i * x_step + row]
            for i2 in range(rows, n2):
                x_at, y_at = i0 * x0 + i1 * x1 + i2 * x2, i0 * y0 + i1 * y1 + i2 * y2
                if 0 <= x_step <= 1 and y_step == 1:
                    for i in range(0, size, LANES):
                        store(y, y_at + i, load(x, x_at + i, size - i) if x_step else splat(x[x_at]), size - i)
                else:
                    for i in range(size):
                        y[y_at + i * y_step] = x[x_at + i * x_step]


def copy(program: Program, source: Array, target: Array) -> None:
    """Copy between two NumPy views, however they are strided."""
    for walk in strides.walk_views(*[view.view(f"i{target.itemsize}") for view in (source, target)]):
        program.add(_copy, *walk)


def clear(program: Program, x: Array) -> None:
    copy(program, np.zeros((), x.dtype), x)


def _part(x: Array, axis: int, start: int, stop: int | None) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


launches("transpose", "channels_last")(lambda program, x, y, axes: copy(program, x.transpose(axes), y))
launches("slice")(lambda program, x, y, axis, start, stop: copy(program, _part(x, axis, start, stop), y))
launches("broadcast")(lambda program, x, y, shape: copy(program, x, y))


@launches("concat")
def concat(program: Program, *buffers: Array, axis: int) -> None:
    *parts, y = buffers
    for part, stop in zip(parts, itertools.accumulate(part.shape[axis] for part in parts)):
        copy(program, part, _part(y, axis, stop - part.shape[axis], stop))


@launches("pad")
def pad(program: Program, x: Array, y: Array, *, axis: int, before: int, after: int) -> None:
    stop = before + x.shape[axis]
    copy(program, x, _part(y, axis, before, stop))
    for margin in (_part(y, axis, 0, before), _part(y, axis, stop, None)):
        if margin.size:
            clear(program, margin)


_BLOCK = 32  # terms summed on their own before they join the total, which keeps rounding errors small


@Kernel
def _sum(x: Floats, y: Floats, outer: int, count: int, inner: int, divisor: int) -> None:
    """The sum over the middle axis of (outer, count, inner)."""
    for o in range(outer):
        if inner == 1:
            whole = 0.0
            for block in range(0, count, _BLOCK * LANES):
                part = splat(ZERO)
                for i in range(block, min(count, block + _BLOCK * LANES), LANES):
                    part += load(x, o * count + i, count - i)
                whole += total(part)
            y[o] = whole / divisor
            continue
        for block in range(0, max(count, 1), _BLOCK):
            for i in range(0, inner, LANES):
                part = splat(ZERO)
                for row in range(block, min(count, block + _BLOCK)):
                    part += load(x, (o * count + row) * inner + i, inner - i)
                if block:
                    part += load(y, o * inner + i, inner - i)
                store(y, o * inner + i, part / F(divisor) if block + _BLOCK >= count else part, inner - i)


@launches("sum")
def sum_over(program: Program, x: Array, y: Array, *, axes: tuple[int, ...], keepdims: bool, mean: bool) -> None:
    passes = strides.summing_passes(x.shape, axes)
    source: Array = x
    for number, (outer, count, inner) in enumerate(passes, 1):
        target = y if number == len(passes) else program.scratch(outer * inner)
        program.add(_sum, source, target, outer, count, inner, count if mean else 1)
        source = target
