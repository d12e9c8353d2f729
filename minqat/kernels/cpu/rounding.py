"""Kernels of fake quantization. Their results are the references' to the bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Bytes, Floats, convert, first, greatest, load, splat, store, total
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import INFINITY, NAN, ZERO, fake_quant, grid_slopes, larger, read_grid
from minqat.kernels.grid_formulas import fitted_rows, least_scale, write_bias_grids, write_grid
from minqat.kernels.primitives import LANES, fma, inline, maximum, where
from minqat.ops.grid import AxisRange, channel_layout
from minqat.runtime.backend import Call

_OFF = np.array([[1], [0], [0], [0], [0]], np.float32)


def grid_or_off(grid: Array | None) -> Array:
    return _OFF if grid is None else grid


@inline
def _snap_lanes(x: Floats, y: Floats, inside: Bytes, at: int, left: int, grid: Any) -> None:
    rounded, in_range = fake_quant(load(x, at, left), grid)
    store(y, at, rounded, left)
    store(inside, at, convert(in_range, np.uint8), left)


@Kernel
def _fake_quantize(x: Floats, grids: Floats, y: Floats, inside: Bytes, outer: int, channels: int, inner: int) -> None:
    for o in range(outer):
        for channel in range(channels):
            grid, start = read_grid(grids, channel, channels), (o * channels + channel) * inner
            for i in range(0, inner, LANES):
                _snap_lanes(x, y, inside, start + i, inner - i, grid)


@inline
def load_grids(grids: Floats, channel: int, channels: int, left: int) -> Any:
    """Like `read_grid`, with a channel in each lane."""
    scale, zero_point = load(grids, channel, left), load(grids, channels + channel, left)
    qmin, qmax = load(grids, 2 * channels + channel, left), load(grids, 3 * channels + channel, left)
    return scale, zero_point, qmin, qmax, grids[4 * channels] != 0


@Kernel
def _fake_quantize_columns(x: Floats, grids: Floats, y: Floats, inside: Bytes, rows: int, channels: int) -> None:
    """Channels on the last axis: each lane has its own grid."""
    for row in range(rows):
        for i in range(0, channels, LANES):
            _snap_lanes(x, y, inside, row * channels + i, channels - i, load_grids(grids, i, channels, channels - i))


@launches("fake_quantize", "pin")
def fake_quantize(program: Program, x: Array, *buffers: Array, axes: AxisRange) -> None:
    outer, channels, inner = channel_layout(x.shape, axes)
    if inner == 1:
        program.add(_fake_quantize_columns, x, *buffers, outer, channels)
    else:
        program.add(_fake_quantize, x, *buffers, outer, channels, inner)


@Kernel
def _keep_where(g: Floats, inside: Bytes, y: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        kept = convert(load(inside, i, size - i), np.int32) > 0
        store(y, i, where(kept, load(g, i, size - i), ZERO), size - i)


launches("keep_where")(lambda program, g, inside, y: program.add(_keep_where, g, inside, y, g.size))


def _pieces_of_fake_quantize(call: Call, count: int) -> list[Call]:
    (x, grids), (outer, channels, inner) = call.inputs, channel_layout(call.outputs[0].shape, call.attrs["axes"])
    axis = 0 if outer > 1 else 1 if channels > 1 else 2
    count = min(count, (outer, channels, inner)[axis])
    parts = [np.array_split(np.reshape(a, (outer, channels, inner)), count, axis) for a in (x, *call.outputs)]  # type: ignore[arg-type]
    own_grids = np.array_split(np.asarray(grids), count, 1) if axis == 1 else [grids] * count
    return [
        Call(call.op, [part, np.ascontiguousarray(grid)], outputs, {"axes": (1, 2)})
        for grid, part, *outputs in zip(own_grids, *parts)
    ]


def _pieces_of_keep_where(call: Call, count: int) -> list[Call]:
    parts = [np.array_split(np.ravel(array), count) for array in (*call.inputs, *call.outputs)]  # type: ignore[arg-type]
    return [Call(call.op, [g, inside], [y], {}) for g, inside, y in zip(*parts)]


# Each gives calls that together do the work of one, and may run at the same time.
DIVISIBLE = {"fake_quantize": _pieces_of_fake_quantize, "keep_where": _pieces_of_keep_where}


@Kernel
def _grid_gradient(g: Floats, x: Floats, grids: Floats, result: Floats, outer: int, channels: int, inner: int) -> None:
    for i in range(5 * channels):
        result[i] = ZERO
    for channel in range(channels if grids[4 * channels] else 0):
        grid, by_scale, by_zero_point = read_grid(grids, channel, channels), splat(ZERO), splat(ZERO)
        for start in range(channel * inner, outer * channels * inner, channels * inner):
            for i in range(0, inner, LANES):
                arriving, slopes = load(g, start + i, inner - i), grid_slopes(load(x, start + i, inner - i), grid)
                by_scale, by_zero_point = fma(arriving, slopes[0], by_scale), fma(arriving, slopes[1], by_zero_point)
        result[channel], result[channels + channel] = total(by_scale), total(by_zero_point)


@launches("grid_gradient")
def grid_gradient(program: Program, g: Array, *buffers: Array, axes: AxisRange) -> None:
    program.add(_grid_gradient, g, *buffers, *channel_layout(g.shape, axes))


@inline
def reach(x: Floats, start: int, stop: int, stride: int, size: int) -> tuple[Any, Any]:
    """The negated minimum and the maximum of runs of `size` values, or NaN twice if there is one."""
    below, above, poison = splat(-INFINITY), splat(-INFINITY), splat(ZERO)
    for run in range(start, stop, stride):
        for i in range(0, size, LANES):
            values = where(first(size - i), load(x, run + i, size - i), x[run])
            below, above = maximum(-values, below), maximum(values, above)
            poison = where(values != values, values, poison)
    return (greatest(below), greatest(above)) if total(poison) == ZERO else (NAN, NAN)


@Kernel
def _extremes(x: Floats, due: Floats, result: Floats, outer: int, channels: int, inner: int) -> None:
    for i in range(2 * channels):
        result[i] = -INFINITY
    if due[0] and inner > 1:
        for channel in range(channels):
            below, above = reach(x, channel * inner, outer * channels * inner, channels * inner, inner)
            result[channel], result[channels + channel] = below, above
    elif due[0]:
        for row in range(outer):
            for i in range(0, channels, LANES):
                n, values = channels - i, load(x, row * channels + i, channels - i)
                store(result, i, larger(-values, load(result, i, n)), n)
                store(result, channels + i, larger(values, load(result, channels + i, n)), n)


@launches("extremes")
def extremes(program: Program, x: Array, due: Array, result: Array, *, axes: AxisRange) -> None:
    program.add(_extremes, x, due, result, *channel_layout(x.shape, axes))


@Kernel
def _weight_grids(
    weight: Floats, bias: Floats, input_grid: Floats, on: Floats, grids: Floats, bias_grids: Floats,
    channels: int, inner: int, biases: int, groups: int, qmin: int, qmax: int, symmetric: int,
) -> None:  # fmt: skip
    each, of_bias = biases // channels, (bias, input_grid, bias_grids, biases, groups)
    for channel in range(channels):
        members = range(channel * each, (channel + 1) * each)
        below, above = reach(weight, channel * inner, channel * inner + 1, 1, inner)
        grid = fitted_rows(below, above, least_scale(of_bias, members), qmin, qmax, symmetric, on[0])
        write_grid(grids, channel, channels, grid)
        write_bias_grids(of_bias, members, grid)


@launches("weight_grids")
def weight_grids(
    program: Program, weight: Array, bias: Array | None, input_grid: Array | None, on: Array, grids: Array,
    bias_grids: Array | None = None, *, channels: int, qmin: int, qmax: int, symmetric: bool,
) -> None:  # fmt: skip
    biases, groups = [0 if grid is None else grid.shape[1] for grid in (bias_grids, input_grid)]
    buffers = weight, bias, input_grid, on, grids, bias_grids
    program.add(_weight_grids, *buffers, channels, weight.size // channels, biases, groups, qmin, qmax, symmetric)
