"""Kernels of windows, their maximum, and batch norm."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.formats.qparams import QParams
from minqat.kernels.cuda.intrinsics import split
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Ints, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import SUMS, Reduction
from minqat.kernels.cuda.rounding import channel_of, first_rows
from minqat.kernels.cuda.threads import position
from minqat.kernels.formulas import ONE, ZERO, Real, larger
from minqat.kernels.primitives import fma, sqrt
from minqat.ops.grid import channel_layout
from minqat.ops.images import Pair, patch_sources


@Kernel
def _patches(
    block: int, x: Floats, y: FloatsOut, sources: Ints, padding: float,
    size: int, channels: int, pixels: int, windows: int, area: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        rest, place = split(at, area)
        rest, channel = split(rest, channels)
        sample, window = split(rest, windows)
        source = sources[window * area + place]
        y[at] = padding if source < 0 else x[(sample * channels + channel) * pixels + source]


@Kernel
def _patches_backward(
    block: int, g: Floats, dx: FloatsOut, uses: Ints, edges: Ints,
    size: int, channels: int, pixels: int, windows: int, area: int,
) -> None:  # fmt: skip
    """A thread adds up for one pixel, whose places in a sample's windows are `uses[edges[pixel]:edges[pixel + 1]]`."""
    at = position(block)
    if at < size:
        rest, pixel = split(at, pixels)
        sample, channel = split(rest, channels)
        start, total = (sample * windows * channels + channel) * area, ZERO
        for use in range(edges[pixel], edges[pixel + 1]):
            total += g[start + uses[use]]
        dx[at] = total


def _window_sizes(images: DeviceArray, rows: DeviceArray) -> tuple[int, int, int, int]:
    """(channels, pixels in an image, windows, values in a window)."""
    return images.shape[1], images.shape[2] * images.shape[3], rows.shape[1] * rows.shape[2], rows.shape[4]


_INT_PATCHES = _patches.on_codes()


@launches("patches", "int_patches")
def patches(
    program: Program, x: DeviceArray, y: DeviceArray, *, grids: object = None, out: QParams | None = None, **window: Any
) -> None:
    kernel, padding = (_patches, 0.0) if out is None else (_INT_PATCHES, out.zero_point[0])
    sources = program.constant(patch_sources((x.shape[2], x.shape[3]), **window))
    program.spread(kernel, y.size, x, y, sources, padding, y.size, *_window_sizes(x, y))


@launches("patches_backward")
def patches_backward(program: Program, g: DeviceArray, dx: DeviceArray, *, size: Pair, **window: Any) -> None:
    sizes = channels, pixels, _, area = _window_sizes(dx, g)
    sources = patch_sources(size, **window).ravel()
    order = np.argsort(sources, kind="stable")
    uses, edges = order // area * channels * area + order % area, np.searchsorted(sources[order], range(pixels + 1))
    tables = [program.constant(table.astype(np.int32)) for table in (uses, edges)]
    program.spread(_patches_backward, dx.size, g, dx, *tables, dx.size, *sizes)


@Kernel
def _row_max(block: int, x: Floats, y: FloatsOut, rows: int, width: int) -> None:
    row = position(block)
    if row < rows:
        best = x[row * width]
        for i in range(1, width):
            best = larger(best, x[row * width + i])
        y[row] = best


@Kernel
def _row_max_backward(block: int, g: Floats, x: Floats, dx: FloatsOut, rows: int, width: int) -> None:
    row = position(block)
    if row < rows:
        chosen, best = row * width, x[row * width]
        for at in range(row * width, (row + 1) * width):
            if best == best and not x[at] <= best:
                chosen, best = at, x[at]
            dx[at] = ZERO
        dx[chosen] = g[row]


_INT_ROW_MAX = _row_max.on_codes()


@launches("row_max", "int_row_max")
def row_max(program: Program, x: DeviceArray, y: DeviceArray, **grids: object) -> None:
    program.spread(_INT_ROW_MAX if grids else _row_max, y.size, x, y, y.size, x.shape[-1])


@launches("row_max_backward")
def row_max_backward(program: Program, g: DeviceArray, x: DeviceArray, dx: DeviceArray) -> None:
    program.spread(_row_max_backward, g.size, g, x, dx, g.size, x.shape[-1])


def _deviations(at: int, x: Floats, means: Floats, channels: int, inner: int) -> tuple[Real, Real]:
    centred = x[at] - means[channel_of(at, channels, inner)]
    return centred * centred, ZERO


def _channel_gain_and_bias(
    at: int, g: Floats, x: Floats, moments: Floats, epsilon: float, channels: int, inner: int
) -> tuple[Real, Real]:
    channel = channel_of(at, channels, inner)
    return g[at] * (x[at] - moments[channel]) / sqrt(moments[channels + channel] + epsilon), g[at]


_DEVIATIONS, _GAIN_AND_BIAS = Reduction(_deviations, SUMS), Reduction(_channel_gain_and_bias, SUMS)


@Kernel
def _batch_norm(
    block: int, x: Floats, gain: Floats, bias: Floats, running: Floats, training: Floats, measured: Floats,
    y: FloatsOut, moments: FloatsOut, epsilon: float, size: int, channels: int, inner: int,
) -> None:  # fmt: skip
    at, used = position(block), measured if training[0] != ZERO else running
    if at < size:
        channel = channel_of(at, channels, inner)
        factor = gain[channel] / sqrt(used[channels + channel] + epsilon)
        y[at] = fma(x[at] - used[channel], factor, bias[channel])
    if at < channels:
        moments[at], moments[channels + at] = used[at], used[channels + at]


@Kernel
def _batch_norm_backward(
    block: int, g: Floats, x: Floats, gain: Floats, moments: Floats, training: Floats, dx: FloatsOut,
    d_gain: Floats, d_bias: Floats, epsilon: float, share: float, size: int, channels: int, inner: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        channel = channel_of(at, channels, inner)
        inverse = ONE / sqrt(moments[channels + channel] + epsilon)
        through_moments = fma((x[at] - moments[channel]) * inverse, d_gain[channel], d_bias[channel]) * share
        dx[at] = (g[at] - through_moments * training[0]) * inverse * gain[channel]


@launches("batch_norm")
def batch_norm(program: Program, x: DeviceArray, *buffers: DeviceArray, epsilon: float) -> None:
    *inputs, y, moments = buffers
    layout = batch, channels, inner = channel_layout(x.shape, (1, 2))
    measured, training = program.scratch(2 * channels), inputs[-1]
    means, variances = first_rows(measured, channels)
    SUMS.by_channel(program, layout, (x, x), (means, None), training, batch * inner)
    _DEVIATIONS.by_channel(program, layout, (x, means, channels, inner), (variances, None), training, batch * inner)
    sizes = x.size, channels, inner
    program.spread(_batch_norm, max(x.size, channels), x, *inputs, measured, y, moments, float(epsilon), *sizes)


@launches("batch_norm_backward")
def batch_norm_backward(program: Program, *buffers: DeviceArray, epsilon: float) -> None:
    g, x, _, moments, _, _, d_gain, d_bias = buffers
    layout = _, channels, inner = channel_layout(x.shape, (1, 2))
    _GAIN_AND_BIAS.by_channel(program, layout, (g, x, moments, float(epsilon), channels, inner), (d_gain, d_bias))
    program.spread(_batch_norm_backward, x.size, *buffers, float(epsilon), channels / x.size, x.size, channels, inner)
