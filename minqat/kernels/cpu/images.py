"""Kernels of windows, their maximum, and batch norm."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.kernels.cpu.lanes import Floats, Ints, Items, as_float, first, load, offset, splat, store, total
from minqat.kernels.cpu.program import Kernel, Program, launches
from minqat.kernels.formulas import ONE, ZERO, F, larger
from minqat.kernels.primitives import LANES, fma, sqrt, where
from minqat.ops.grid import channel_layout
from minqat.ops.images import Pair, patch_sources


@Kernel
def _patches(
    zero: int, x: Items, y: Items, sources: Ints, batch: int, channels: int, pixels: int, windows: int, area: int
) -> None:
    """Items are whole numbers: codes, or the bits of floats."""
    for sample in range(batch):
        image = offset(x, sample * channels * pixels)
        for window in range(windows):
            row = offset(y, (sample * windows + window) * channels * area)
            for place in range(area):
                source = sources[window * area + place]
                for channel in range(channels):
                    row[channel * area + place] = zero if source < 0 else image[channel * pixels + source]


@Kernel
def _patches_backward(
    g: Floats, dx: Floats, sources: Ints, batch: int, channels: int, pixels: int, windows: int, area: int
) -> None:
    for sample in range(batch):
        image = offset(dx, sample * channels * pixels)
        for i in range(channels * pixels):
            image[i] = ZERO
        for window in range(windows):
            row = offset(g, (sample * windows + window) * channels * area)
            for place in range(area):
                source = sources[window * area + place]
                for channel in range(channels if source >= 0 else 0):
                    image[channel * pixels + source] += row[channel * area + place]


def _window_layout(images: Array, **window: Any) -> tuple[Array, int, int, int, int, int]:
    """The table of sources; then the batch, channels, pixels in an image, windows, and values in a window."""
    batch, channels, height, width = images.shape
    sources = patch_sources((height, width), **window)
    return sources, batch, channels, height * width, sources.shape[0] * sources.shape[1], sources.shape[2]


@launches("patches")
def patches(program: Program, x: Array, y: Array, **window: Any) -> None:
    program.add(_patches, 0, x.view(np.int32), y.view(np.int32), *_window_layout(x, **window))


@launches("int_patches")
def int_patches(program: Program, x: Array, y: Array, *, grids: object, out: QParams, **window: Any) -> None:
    program.add(_patches, out.zero_point[0], x, y, *_window_layout(x, **window))


@launches("patches_backward")
def patches_backward(program: Program, g: Array, dx: Array, *, size: Pair, **window: Any) -> None:
    program.add(_patches_backward, g, dx, *_window_layout(dx, **window))


@Kernel
def _row_max(x: Items, y: Items, rows: int, width: int) -> None:
    for row in range(rows):
        best = x[row * width]
        for i in range(1, width):
            best = larger(best, x[row * width + i])
        y[row] = best


@Kernel
def _row_max_backward(g: Floats, x: Floats, dx: Floats, rows: int, width: int) -> None:
    for row in range(rows):
        chosen, best = row * width, x[row * width]
        for at in range(row * width, (row + 1) * width):
            beats = (best == best) & ((x[at] > best) | (x[at] != x[at]))
            chosen, best, dx[at] = where(beats, at, chosen), where(beats, x[at], best), ZERO
        dx[chosen] = g[row]


launches("row_max")(lambda program, x, y: program.add(_row_max, x, y, y.size, x.shape[-1]))
launches("int_row_max")(lambda program, x, y, grids, out: program.add(_row_max, x, y, y.size, x.shape[-1]))
launches("row_max_backward")(lambda program, g, x, dx: program.add(_row_max_backward, g, x, dx, g.size, x.shape[-1]))


@Kernel
def _batch_norm(
    x: Floats, gain: Floats, bias: Floats, running: Floats, training: Floats, y: Floats, moments: Floats,
    batch: int, channels: int, inner: int, epsilon: int,
) -> None:  # fmt: skip
    for channel in range(channels):
        runs = range(channel * inner, batch * channels * inner, channels * inner)
        mean, variance = running[channel], running[channels + channel]
        if training[0]:
            whole, squares = 0.0, 0.0
            for run in runs:
                for i in range(0, inner, LANES):
                    whole += total(load(x, run + i, inner - i))
            mean = F(whole / (batch * inner))
            for run in runs:
                for i in range(0, inner, LANES):
                    centred = where(first(inner - i), load(x, run + i, inner - i) - mean, ZERO)
                    squares += total(centred * centred)
            variance = F(squares / (batch * inner))
        moments[channel], moments[channels + channel] = mean, variance
        factor = gain[channel] / sqrt(variance + as_float(epsilon))
        for run in runs:
            for i in range(0, inner, LANES):
                store(y, run + i, fma(load(x, run + i, inner - i) - mean, factor, bias[channel]), inner - i)


@Kernel
def _batch_norm_backward(
    g: Floats, x: Floats, gain: Floats, moments: Floats, training: Floats, dx: Floats, d_gain: Floats, d_bias: Floats,
    batch: int, channels: int, inner: int, epsilon: int,
) -> None:  # fmt: skip
    for channel in range(channels):
        runs = range(channel * inner, batch * channels * inner, channels * inner)
        mean, inverse = moments[channel], ONE / sqrt(moments[channels + channel] + as_float(epsilon))
        along, plain = splat(ZERO), splat(ZERO)
        for run in runs:
            for i in range(0, inner, LANES):
                arriving = load(g, run + i, inner - i)
                along, plain = fma(arriving, load(x, run + i, inner - i) - mean, along), plain + arriving
        d_gain[channel], d_bias[channel] = total(along) * inverse, total(plain)
        share = training[0] / F(batch * inner)
        shift, tilt, factor = d_bias[channel] * share, d_gain[channel] * share * inverse, gain[channel] * inverse
        for run in runs:
            for i in range(0, inner, LANES):
                through_moments = fma(load(x, run + i, inner - i) - mean, tilt, shift)
                store(dx, run + i, (load(g, run + i, inner - i) - through_moments) * factor, inner - i)


@launches("batch_norm")
def batch_norm(program: Program, x: Array, *buffers: Array, epsilon: float) -> None:
    program.add(_batch_norm, x, *buffers, *channel_layout(x.shape, (1, 2)), float(epsilon))


@launches("batch_norm_backward")
def batch_norm_backward(program: Program, g: Array, *buffers: Array, epsilon: float) -> None:
    program.add(_batch_norm_backward, g, *buffers, *channel_layout(g.shape, (1, 2)), float(epsilon))
