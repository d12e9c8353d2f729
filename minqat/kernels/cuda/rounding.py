"""Kernels of fake quantization. Their results are the references' to the bit."""

from __future__ import annotations

from typing import Any

from minqat.kernels.cuda.intrinsics import QUAD, each, present, split
from minqat.kernels.cuda.kernel import Bytes, BytesOut, Floats, FloatsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.movement import copy_whole
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import MAXIMA, SUMS, Reduction
from minqat.kernels.cuda.threads import position, read, write
from minqat.kernels.formulas import ONE, ZERO, Grid, Real, fake_quant, grid_slopes, read_grid
from minqat.kernels.primitives import inline, where
from minqat.ops.grid import AxisRange, channel_layout


@inline
def site_grid(site: Floats) -> Grid:
    """The grid of a site inside an op, which is off when there is none."""
    return read_grid(site, 0, 1) if present(site) else (ONE, ZERO, ZERO, ZERO, False)


@inline
def channel_of(at: int, channels: int, inner: int) -> int:
    return split(split(at, inner)[0], channels)[1] if channels > 1 else 0


@Kernel
def _fake_quantize(
    block: int, x: Floats, grids: Floats, y: FloatsOut, inside: BytesOut, size: int, channels: int, inner: int
) -> None:
    at = QUAD * position(block)
    if channels == 1 or inner % QUAD == 0:
        values = read(x, at, size - at)
        rounded, in_range = each(fake_quant, values, read_grid(grids, channel_of(at, channels, inner), channels))
        write(y, at, rounded, size - at)
        write(inside, at, in_range, size - at)
    else:
        for i in range(at, min(size, at + QUAD)):
            y[i], inside[i] = fake_quant(x[i], read_grid(grids, channel_of(i, channels, inner), channels))


@launches("fake_quantize", "pin")
def fake_quantize(program: Program, x: DeviceArray, *buffers: DeviceArray, axes: AxisRange) -> None:
    program.spread(_fake_quantize, x.size, x, *buffers, x.size, *channel_layout(x.shape, axes)[1:], each=QUAD)


@inline
def _kept(g: Real, inside: Any) -> Real:
    return where(inside != 0, g, ZERO)


@Kernel
def _keep_where(block: int, g: Floats, inside: Bytes, y: FloatsOut, size: int) -> None:
    at = QUAD * position(block)
    write(y, at, each(_kept, read(g, at, size - at), read(inside, at, size - at)), size - at)


launches("keep_where")(lambda program, g, *rest: program.spread(_keep_where, g.size, g, *rest, g.size, each=QUAD))


def _grid_slopes(at: int, g: Floats, x: Floats, grids: Floats, channels: int, inner: int) -> tuple[Real, Real]:
    by_scale, by_zero_point = grid_slopes(x[at], read_grid(grids, channel_of(at, channels, inner), channels))
    return g[at] * by_scale, g[at] * by_zero_point


def _reach(at: int, x: Floats) -> tuple[Real, Real]:
    return -x[at], x[at]


_GRID_SLOPES, REACH = Reduction(_grid_slopes, SUMS), Reduction(_reach, MAXIMA)


def first_rows(array: DeviceArray, channels: int) -> tuple[DeviceArray, DeviceArray]:
    return array.part(0, channels), array.part(channels, channels)


@launches("grid_gradient")
def grid_gradient(
    program: Program, g: DeviceArray, x: DeviceArray, grid: DeviceArray, result: DeviceArray, *, axes: AxisRange
) -> None:
    layout = _, channels, inner = channel_layout(g.shape, axes)
    operands, on = (g, x, grid, channels, inner), grid.part(4 * channels)
    _GRID_SLOPES.by_channel(program, layout, operands, first_rows(result, channels), on)
    copy_whole(program, None, result.part(2 * channels))


@launches("extremes")
def extremes(program: Program, x: DeviceArray, due: DeviceArray, result: DeviceArray, *, axes: AxisRange) -> None:
    REACH.by_channel(program, channel_layout(x.shape, axes), [x], first_rows(result, result.shape[1]), due)
