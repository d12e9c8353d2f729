"""Kernels of convolution and of `take`. The windows of a few samples at a time are gathered, and then multiplied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minqat.core.op import Array, Shape
from minqat.formats.qparams import QParams
from minqat.kernels.cuda import dense
from minqat.kernels.cuda.intrinsics import split
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Ints, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import LAUNCHERS, Program, launches
from minqat.kernels.cuda.threads import position
from minqat.kernels.formulas import ZERO
from minqat.ops.conv import groups_of
from minqat.ops.windows import Pair, Window

_CHUNK_VALUES = 1 << 24  # of gathered windows, unless one sample's are more


@Kernel
def _gather_rows(
    block: int, x: Floats, rows: FloatsOut, fill: float, by_tap: int, size: int, sources: Ints, windows: int, taps: int,
    pixels: int, groups: int, channels: int,
) -> None:  # fmt: skip
    """Rows of (groups, channels, taps) as a float weight's are, or `by_tap` of (groups, taps, channels)."""
    at = position(block)
    if at < size:
        rest, place = split(at, taps * channels)
        outer, inner = split(place, channels if by_tap else taps)
        tap, channel = (outer, inner) if by_tap else (inner, outer)
        rest, group = split(rest, groups)
        sample, window = split(rest, windows)
        source = sources[window * taps + tap]
        rows[at] = fill if source < 0 else x[((sample * pixels + source) * groups + group) * channels + channel]


GATHER_CODES = _gather_rows.on_codes()


@Kernel
def _scatter_rows(
    block: int, rows: Floats, dx: FloatsOut, size: int, channels: int, uses: Ints, edges: Ints, windows: int, taps: int,
    pixels: int,
) -> None:  # fmt: skip
    """A thread adds up for one channel of one pixel, so the order of its sum is fixed."""
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, pixel = split(rest, pixels)
        total = ZERO
        for use in range(edges[pixel], edges[pixel + 1]):
            window, tap = split(uses[use], taps)
            total += rows[((sample * windows + window) * channels + channel) * taps + tap]
        dx[at] = total


def readers(program: Program, sources: Array, pixels: int) -> tuple[Any, ...]:
    """`sources` turned round: the taps that read a pixel are `uses[edges[pixel]:edges[pixel + 1]]`. Then the sizes."""
    uses = np.argsort(sources.ravel(), kind="stable")
    edges = np.searchsorted(sources.ravel()[uses], np.arange(pixels + 1))
    return *(program.constant(table.astype(np.int32)) for table in (uses, edges)), *sources.shape, pixels


def gathering(program: Program, images: Shape, window: Window, groups: int = 1) -> tuple[Any, ...]:
    """The last arguments of a kernel that reads windows."""
    sources = window.sources(images)
    return program.constant(sources), *sources.shape, images[1] * images[2], groups, images[3] // groups


def chunks(
    program: Program, images: DeviceArray, results: DeviceArray, weight: Shape
) -> Iterator[tuple[DeviceArray, DeviceArray, DeviceArray]]:
    """For a few samples at a time: their images, room for their rows, and their part of a result or its gradient."""
    windows, groups = math.prod(results.shape[1:3]), groups_of(weight)
    count = min(images.shape[0], max(1, _CHUNK_VALUES // (windows * groups * weight[-1])))
    room = program.scratch(count * windows * groups * weight[-1], images.dtype)
    for start in range(0, images.shape[0], count):
        samples = min(count, images.shape[0] - start)
        x, y = (each.part(start * math.prod(each.shape[1:])) for each in (images, results))
        rows = samples * windows, groups
        yield (
            x._replace(shape=(samples, *images.shape[1:])),
            room._replace(shape=(*rows, weight[-1])),
            y._replace(shape=(*rows, weight[-2])),
        )


@launches("conv", "grouped_conv")
def conv(
    program: Program, x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None, y: DeviceArray, **window: Any
) -> None:
    layout = gathering(program, x.shape, Window(**window), groups_of(weight.shape))
    for images, rows, part in chunks(program, x, y, weight.shape):
        program.spread(_gather_rows, rows.size, images, rows, 0.0, False, rows.size, *layout)
        dense.linear(program, rows, weight, bias, part)


@launches("conv_backward_input")
def conv_backward_input(
    program: Program, g: DeviceArray, weight: DeviceArray, dx: DeviceArray, *, size: Pair, **window: Any
) -> None:
    layout = readers(program, Window(**window).sources(dx.shape), math.prod(size))
    for images, rows, part in chunks(program, dx, g, weight.shape):
        dense.linear_backward_input(program, part, weight, rows)
        program.spread(_scatter_rows, images.size, rows, images, images.size, dx.shape[3], *layout)


@launches("conv_backward_weight")
def conv_backward_weight(
    program: Program, g: DeviceArray, x: DeviceArray, dw: DeviceArray, *, shape: Shape, **window: Any
) -> None:
    layout, (first, *others) = (
        gathering(program, x.shape, Window(**window), groups_of(shape)),
        chunks(program, x, g, shape),
    )
    more = program.scratch(dw.size)._replace(shape=shape) if others else dw
    for (images, rows, part), total in zip((first, *others), (dw, *[more] * len(others))):
        program.spread(_gather_rows, rows.size, images, rows, 0.0, False, rows.size, *layout)
        dense.linear_backward_weight(program, part, rows, total, grouped=True)
        if total is not dw:
            LAUNCHERS["add"](program, dw, total, dw)


@launches("take", "int_take")
def take(
    program: Program, x: DeviceArray, y: DeviceArray, *, axis: int, indices: Array, grids: object = None,
    out: QParams | None = None,
) -> None:  # fmt: skip
    """It gathers windows of one tap."""
    kernel, fill = (GATHER_CODES, out.zero_point[0]) if out else (_gather_rows, 0.0)
    layout = program.constant(indices.astype(np.int32)), len(indices), 1, x.shape[axis], 1
    program.spread(kernel, y.size, x, y, fill, True, y.size, *layout, math.prod(x.shape[axis + 1 :]))


@launches("take_backward")
def take_backward(program: Program, g: DeviceArray, dx: DeviceArray, *, axis: int, indices: Array, size: int) -> None:
    layout = readers(program, indices[:, None], size)
    program.spread(_scatter_rows, dx.size, g, dx, dx.size, math.prod(dx.shape[axis + 1 :]), *layout)
