"""One strided copy, which serves every op that moves values, and the sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Shape
from minqat.kernels import strides
from minqat.kernels.cuda.intrinsics import load_quad, present, retyped, split, store_quad
from minqat.kernels.cuda.kernel import Bytes, BytesOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import sum_middle
from minqat.kernels.cuda.threads import position
from minqat.kernels.primitives import inline


@inline
def _move(x: Any, y: Any, x_at: int, y_at: int, wanted: bool) -> None:
    y[y_at] = x[x_at] if wanted else 0


@Kernel
def _copy(
    block: int, x: Bytes, y: BytesOut, unit: int, n0: int, n1: int, n2: int, n3: int,
    x0: int, x1: int, x2: int, x3: int, y0: int, y1: int, y2: int, y3: int, low: int, high: int,
) -> None:  # fmt: skip
    """A thread moves `unit` bytes. It writes zero where its last index is outside [low, high), or x is absent."""
    rest, i3 = split(position(block), n3)
    rest, i2 = split(rest, n2)
    i0, i1 = split(rest, n1)
    if i0 < n0:
        x_at, y_at = i0 * x0 + i1 * x1 + i2 * x2 + (i3 - low) * x3, i0 * y0 + i1 * y1 + i2 * y2 + i3 * y3
        wanted, zero = low <= i3 < high and present(x), np.int32(0)
        if unit == 16:
            quad = load_quad(retyped(x, np.int32), 4 * x_at) if wanted else (zero, zero, zero, zero)
            store_quad(retyped(y, np.int32), 4 * y_at, quad)
        elif unit == 4:
            _move(retyped(x, np.int32), retyped(y, np.int32), x_at, y_at, wanted)
        elif unit == 2:
            _move(retyped(x, np.int16), retyped(y, np.int16), x_at, y_at, wanted)
        else:
            _move(x, y, x_at, y_at, wanted)


def copy(
    program: Program, x: DeviceArray | None, y: DeviceArray, shape: Shape,
    x_strides: Sequence[int], y_strides: Sequence[int] | None = None,
) -> None:  # fmt: skip
    """Copy between two strided views of `shape`. The target is contiguous by default."""
    for walk in strides.walks(shape, x_strides, y_strides or strides.contiguous(shape)):
        source, target = None if x is None else x.part(walk.starts[0]), y.part(walk.starts[1])
        _add_copy(program, source, target, walk.sizes, walk.strides, (0, walk.sizes[-1]))


def _add_copy(
    program: Program, x: DeviceArray | None, y: DeviceArray,
    sizes: Sequence[int], steps: Sequence[Sequence[int]], window: tuple[int, int],
) -> None:  # fmt: skip
    itemsize = y.dtype.itemsize
    outer_steps = [step for each in steps for size, step in zip(sizes, each[:-1]) if size > 1]
    common = math.gcd(
        itemsize * math.gcd(sizes[-1], *window, *outer_steps), *(array.offset for array in (x, y) if array is not None)
    )
    contiguous = all(each[-1] == 1 for each in steps)
    unit = next(unit for unit in (16, 4, 2, 1) if common % unit == 0) if contiguous else itemsize

    def in_units(counts: Sequence[int]) -> list[int]:
        return [count * itemsize // unit for count in counts]

    loops = [*sizes[:-1], *in_units(sizes[-1:])]
    x_steps, y_steps = ([*in_units(each[:-1]), each[-1]] for each in steps)
    program.spread(_copy, math.prod(loops), x, y, unit, *loops, *x_steps, *y_steps, *in_units(window))


def copy_whole(program: Program, x: DeviceArray | None, y: DeviceArray) -> None:
    """The bytes of x, or zeros."""
    size = y.size
    source = None if x is None else x._replace(shape=(size,), dtype=y.dtype)
    copy(program, source, y, (size,), [1])


@launches("transpose", "channels_last")
def transpose(program: Program, x: DeviceArray, y: DeviceArray, *, axes: tuple[int, ...]) -> None:
    copy(program, x, y, y.shape, [strides.contiguous(x.shape)[axis] for axis in axes])


@launches("broadcast")
def broadcast(program: Program, x: DeviceArray, y: DeviceArray, *, shape: Shape) -> None:
    copy(program, x, y, shape, strides.broadcast(x.shape, len(shape)))


@launches("slice")
def take_slice(program: Program, x: DeviceArray, y: DeviceArray, *, axis: int, start: int, stop: int) -> None:
    steps = strides.contiguous(x.shape)
    copy(program, x.part(start * steps[axis]), y, y.shape, steps)


@launches("concat")
def concat(program: Program, *buffers: DeviceArray, axis: int) -> None:
    *parts, y = buffers
    steps = strides.contiguous(y.shape)
    for part, start in zip(parts, itertools.accumulate((part.shape[axis] for part in parts), initial=0)):
        copy(program, part, y.part(start * steps[axis]), part.shape, strides.contiguous(part.shape), steps)


@launches("pad")
def pad(program: Program, x: DeviceArray, y: DeviceArray, *, axis: int, before: int, after: int) -> None:
    rows, run, padded = math.prod(x.shape[:axis]), math.prod(x.shape[axis:]), math.prod(y.shape[axis:])
    low = before * math.prod(x.shape[axis + 1 :])
    _add_copy(program, x, y, (1, 1, rows, padded), ((0, 0, run, 1), (0, 0, padded, 1)), (low, low + run))


@launches("sum")
def sum_over(
    program: Program, x: DeviceArray, y: DeviceArray, *, axes: tuple[int, ...], keepdims: bool, mean: bool
) -> None:
    passes = strides.summing_passes(x.shape, axes)
    for number, (outer, count, inner) in enumerate(passes, 1):
        target = y if number == len(passes) else program.scratch(outer * inner)
        sum_middle(program, x, target, (outer, count, inner), count if mean else 1)
        x = target
