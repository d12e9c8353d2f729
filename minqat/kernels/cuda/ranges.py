"""Kernels that find grids: from a weight's own range, by learning, or through a histogram."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.kernels.cuda.intrinsics import atomic_add, retyped
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Ints, IntsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.movement import copy_whole
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import SUMS, Reduction
from minqat.kernels.cuda.rounding import REACH, channel_of, first_rows
from minqat.kernels.cuda.threads import add_rows, my_row, position, team_maximum
from minqat.kernels.formulas import ZERO, F, Real
from minqat.kernels.grid_formulas import (
    fitted_rows,
    histogram_place,
    learned_rows,
    least_scale,
    write_bias_grids,
    write_grid,
)
from minqat.kernels.primitives import inline
from minqat.ops.grid import AxisRange, channel_layout
from minqat.ops.ranges import KEYS


@Kernel
def _tally(block: int, bits: Ints, due: Floats, tallies: IntsOut, size: int, channels: int, inner: int) -> None:
    """Counts in whole numbers, whose sum has no order and does not stop at 2**24."""
    start = _TALLIED * position(block)
    for at in range(start, min(size, start + _TALLIED) if due[0] != ZERO else start):
        atomic_add(tallies, channel_of(at, channels, inner) * 2 * KEYS + histogram_place(bits[at]), 1)


@Kernel
def _tallies_to_floats(block: int, counts: FloatsOut, size: int) -> None:
    at = position(block)
    if at < size:
        counts[at] = F(retyped(counts, np.int32)[at])


def _powers(at: int, x: Floats) -> tuple[Real, Real]:
    return x[at], x[at] * x[at]


_TALLIED = 8  # values for each thread
_POWERS = Reduction(_powers, SUMS)


@launches("histogram")
def histogram(
    program: Program, x: DeviceArray, due: DeviceArray, counts: DeviceArray, sums: DeviceArray, *, axes: AxisRange
) -> None:
    layout = _, channels, inner = channel_layout(x.shape, axes)
    copy_whole(program, None, counts)
    program.spread(_tally, x.size, x, due, counts, x.size, channels, inner, each=_TALLIED)
    program.spread(_tallies_to_floats, counts.size, counts, counts.size)
    _POWERS.by_channel(program, layout, [x], first_rows(sums, channels), due)


@inline
def _my_channel(block: int, channels: int, each: int, team: int) -> tuple[int, Any, bool]:
    """A team takes a channel, and shares out its biases."""
    channel, share, leads = my_row(block, channels, each, team)
    return channel, range(channel * each + share.start, channel * each + share.stop, team), leads


@Kernel
def _weight_grids(
    block: int, reach: Floats, on: Floats, grids: FloatsOut, qmin: int, qmax: int, symmetric: int,
    bias: Floats, input_grid: Floats, bias_grids: FloatsOut, groups: int, channels: int, each: int, team: int,
) -> None:  # fmt: skip
    channel, members, leads = _my_channel(block, channels, each, team)
    biases = bias, input_grid, bias_grids, channels * each, groups
    floor = team_maximum(least_scale(biases, members), team)
    grid = fitted_rows(reach[channel], reach[channels + channel], floor, qmin, qmax, symmetric, on[0])
    write_bias_grids(biases, members, grid)
    if leads:
        write_grid(grids, channel, channels, grid)


@Kernel
def _learned_grids(
    block: int, shifts: Floats, start: Floats, grids: FloatsOut, slopes: FloatsOut,
    pace: float, gain: float, symmetric: int,
    bias: Floats, input_grid: Floats, bias_grids: FloatsOut, groups: int, channels: int, each: int, team: int,
) -> None:  # fmt: skip
    channel, members, leads = _my_channel(block, channels, each, team)
    biases = bias, input_grid, bias_grids, channels * each, groups
    floor = team_maximum(least_scale(biases, members), team)
    grid, by_stretch, by_slide = learned_rows(shifts, start, channel, channels, floor, pace, symmetric)
    write_bias_grids(biases, members, grid)
    if leads:
        write_grid(grids, channel, channels, grid)
        slopes[channel], slopes[channels + channel] = by_stretch * gain, by_slide * gain


def _add_channels(program: Program, kernel: Kernel, channels: int, arguments: Any, biases: Any) -> None:
    _, input_grid, bias_grids = biases
    count, groups = (0, 0) if bias_grids is None else (bias_grids.shape[1], input_grid.shape[1])
    add_rows(program, kernel, channels, count // channels, *arguments, *biases, groups)


@launches("weight_grids")
def weight_grids(
    program: Program, weight: DeviceArray, bias: DeviceArray | None, input_grid: DeviceArray | None, on: DeviceArray,
    grids: DeviceArray, bias_grids: DeviceArray | None = None, *, channels: int, qmin: int, qmax: int, symmetric: bool,
) -> None:  # fmt: skip
    reach = program.scratch(2 * channels)
    REACH.by_channel(program, (1, channels, weight.size // channels), [weight], first_rows(reach, channels))
    arguments = reach, on, grids, qmin, qmax, symmetric
    _add_channels(program, _weight_grids, channels, arguments, (bias, input_grid, bias_grids))


@launches("learned_grids")
def learned_grids(
    program: Program, shifts: DeviceArray, start: DeviceArray, bias: DeviceArray | None,
    input_grid: DeviceArray | None, grids: DeviceArray, slopes: DeviceArray, bias_grids: DeviceArray | None = None,
    *, pace: float, damping: float, symmetric: bool,
) -> None:  # fmt: skip
    arguments = shifts, start, grids, slopes, float(pace), float(pace * damping), symmetric
    _add_channels(program, _learned_grids, grids.shape[1], arguments, (bias, input_grid, bias_grids))
