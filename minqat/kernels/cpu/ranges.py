"""Kernels of the histogram and of learned grids."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Doubles,
    Floats,
    Ints,
    as_float,
    convert,
    first,
    greatest,
    load,
    offset,
    splat,
    total,
)
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.grid_formulas import histogram_place, learned_rows, least_scale, write_bias_grids, write_grid
from minqat.kernels.primitives import LANES, fma, maximum, minimum, rint, where
from minqat.ops.grid import AxisRange, channel_layout
from minqat.ops.ranges import KEY_SHIFT, KEYS, SIGN


@Kernel
def _histogram(
    x: Floats,
    bits: Ints,
    due: Floats,
    counts: Floats,
    tallies: Ints,
    sums: Floats,
    outer: int,
    channels: int,
    inner: int,
) -> None:
    """`bits` is x, and `tallies` is counts: a float32 would stop counting at 2**24."""
    for i in range(channels * 2 * KEYS):
        tallies[i] = 0
    for channel in range(channels):
        whole, squares, own = 0.0, 0.0, offset(tallies, channel * 2 * KEYS)
        for run in range(channel * inner, outer * channels * inner if due[0] else 0, channels * inner):
            for at in range(run, run + inner):
                own[histogram_place(bits[at])] += 1
                value = x[at] * 1.0  # float64
                whole, squares = whole + value, squares + value * value
        sums[channel], sums[channels + channel] = whole, squares
    for i in range(channels * 2 * KEYS if due[0] else 0):
        counts[i] = tallies[i]


@launches("histogram")
def histogram(program: Program, x: Array, due: Array, counts: Array, sums: Array, *, axes: AxisRange) -> None:
    program.add(_histogram, x, x, due, counts, counts, sums, *channel_layout(x.shape, axes))


@Kernel
def _tally(x: Floats, bits: Ints, figures: Doubles, counts: Ints, tops: Ints, size: int) -> None:
    """`bits` is x. Measuring from the first value keeps a large mean from swamping the deviations."""
    for i in range(2 * SIGN):
        tops[i] = 0
    start = x[0]
    sums, squares, below, above = splat(0.0), splat(0.0), splat(-start), splat(start)
    for i in range(0, size, LANES):
        if size - i >= LANES:
            values = load(x, i, LANES)
            for at in range(i, i + LANES):
                tops[np.uint32(bits[at]) >> KEY_SHIFT] += 1
        else:
            values = where(first(size - i), load(x, i, size - i), start)
            for at in range(i, size):
                tops[np.uint32(bits[at]) >> KEY_SHIFT] += 1
        shifted = convert(values, np.float64) - start
        sums, squares = sums + shifted, fma(shifted, shifted, squares)
        below, above = maximum(-values, below), maximum(values, above)
    shift = total(sums) / size
    figures[0], figures[1], figures[2] = size, start + shift, max(total(squares) - shift * shift * size, 0.0)
    figures[3], figures[4] = -greatest(below), greatest(above)
    for key in range(SIGN):
        counts[SIGN - key] = tops[SIGN + key]
    for key in range(SIGN):
        counts[SIGN + key] = tops[key]
    counts[0], counts[SIGN] = 0, tops[0] + tops[SIGN]


@Kernel
def _squared_errors(
    starts: Doubles, stops: Doubles, counts: Doubles, scale: Doubles, least: Doubles, most: Doubles, errors: Doubles,
    grids: int, buckets: int,
) -> None:  # fmt: skip
    for grid in range(grids):
        sums, per_step, low, high = splat(0.0), 1 / scale[grid], least[grid], most[grid]
        for i in range(0, buckets, LANES):
            start, stop = load(starts, i, buckets - i) * per_step, load(stops, i, buckets - i) * per_step
            begin, end = minimum(high, maximum(low, rint(start))), minimum(high, maximum(low, rint(stop)))
            before, after = start - begin, stop - end
            within = (before * before + before * after + after * after) * (1 / 3)
            across = ((end - begin) * (1 / 12) + (after - before) * within) / (stop - start)
            sums = fma(where(end > begin, across, within), load(counts, i, buckets - i), sums)
        errors[grid] = total(sums) * scale[grid] ** 2


launches("tally")(lambda program, x, *outputs: program.add(_tally, x, x, *outputs, program.scratch(2 * SIGN), x.size))
launches("squared_errors")(
    lambda program, *buffers: program.add(_squared_errors, *buffers, buffers[-1].size, buffers[0].size)
)


@Kernel
def _learned_grids(
    shifts: Floats, start: Floats, bias: Floats, input_grid: Floats, grids: Floats, slopes: Floats, bias_grids: Floats,
    channels: int, biases: int, groups: int, pace: int, gain: int, symmetric: int,
) -> None:  # fmt: skip
    each, of_bias = biases // channels, (bias, input_grid, bias_grids, biases, groups)
    for channel in range(channels):
        members = range(channel * each, (channel + 1) * each)
        floor = least_scale(of_bias, members)
        grid, by_stretch, by_slide = learned_rows(shifts, start, channel, channels, floor, as_float(pace), symmetric)
        write_grid(grids, channel, channels, grid)
        slopes[channel], slopes[channels + channel] = by_stretch * as_float(gain), by_slide * as_float(gain)
        write_bias_grids(of_bias, members, grid)


@launches("learned_grids")
def learned_grids(
    program: Program, shifts: Array, start: Array, bias: Array | None, input_grid: Array | None, grids: Array,
    slopes: Array, bias_grids: Array | None = None, *, pace: float, damping: float, symmetric: bool,
) -> None:  # fmt: skip
    sizes = [0 if grid is None else grid.shape[1] for grid in (grids, bias_grids, input_grid)]
    buffers = shifts, start, bias, input_grid, grids, slopes, bias_grids
    program.add(_learned_grids, *buffers, *sizes, float(pace), float(pace * damping), symmetric)
