"""Kernels of pooling. A thread takes one channel of one window or, on the way back, of one pixel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minqat.kernels.cuda.conv import gathering, readers
from minqat.kernels.cuda.intrinsics import offset, split
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Ints, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import position
from minqat.kernels.formulas import ZERO, larger
from minqat.ops.windows import Margins, Pair, Window, without_padding


@Kernel
def _max_pool(
    block: int, x: Floats, y: FloatsOut, size: int, channels: int, sources: Ints, windows: int, taps: int, pixels: int
) -> None:
    """No source is padding."""
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, window = split(rest, windows)
        image = offset(x, sample * pixels * channels + channel)
        best = image[sources[window * taps] * channels]
        for tap in range(window * taps + 1, (window + 1) * taps):
            best = larger(best, image[sources[tap] * channels])
        y[at] = best


_INT_MAX_POOL = _max_pool.on_codes()


@launches("max_pool", "int_max_pool")
def max_pool(
    program: Program, x: DeviceArray, y: DeviceArray, *, grids: object = None, out: object = None, **window: Any
) -> None:
    sources = without_padding(Window(**window).sources(x.shape))
    layout = program.constant(sources), *sources.shape, x.shape[1] * x.shape[2]
    program.spread(_INT_MAX_POOL if out else _max_pool, y.size, x, y, y.size, x.shape[3], *layout)


@Kernel
def _max_pool_backward(
    block: int, g: Floats, x: Floats, y: Floats, dx: FloatsOut, sources: Ints, size: int, channels: int, uses: Ints,
    edges: Ints, windows: int, taps: int, pixels: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, pixel = split(rest, pixels)
        image, total = offset(x, sample * pixels * channels + channel), ZERO
        for use in range(edges[pixel], edges[pixel + 1]):
            window = split(uses[use], taps)[0]
            result = (sample * windows + window) * channels + channel
            for tap in range(window * taps, uses[use] + 1):  # the first that holds the maximum gets the gradient
                if sources[tap] >= 0 and not image[sources[tap] * channels] < y[result]:
                    value = image[sources[tap] * channels]
                    if value == y[result] or value != value:
                        total += g[result] if tap == uses[use] else ZERO
                        break
        dx[at] = total


@launches("max_pool_backward")
def max_pool_backward(program: Program, *buffers: DeviceArray, **window: Any) -> None:
    dx = buffers[-1]
    sources = Window(**window).sources(dx.shape)
    layout = readers(program, sources, dx.shape[1] * dx.shape[2])
    program.spread(_max_pool_backward, dx.size, *buffers, program.constant(sources), dx.size, dx.shape[3], *layout)


@Kernel
def _avg_pool(
    block: int, x: Floats, y: FloatsOut, divisors: Floats, size: int, channels: int, sources: Ints, windows: int,
    taps: int, pixels: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, window = split(rest, windows)
        total = ZERO
        for tap in range(window * taps, (window + 1) * taps):
            total += x[(sample * pixels + sources[tap]) * channels + channel] if sources[tap] >= 0 else ZERO
        y[at] = total / divisors[window]


@Kernel
def _avg_pool_backward(
    block: int, g: Floats, dx: FloatsOut, divisors: Floats, size: int, channels: int, uses: Ints, edges: Ints,
    windows: int, taps: int, pixels: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, pixel = split(rest, pixels)
        total = ZERO
        for use in range(edges[pixel], edges[pixel + 1]):
            window = split(uses[use], taps)[0]
            total += g[(sample * windows + window) * channels + channel] / divisors[window]
        dx[at] = total


@launches("avg_pool")
def avg_pool(program: Program, x: DeviceArray, y: DeviceArray, *, counted: Margins, **attrs: Any) -> None:
    window = Window(**attrs)
    divisors = program.constant(window.sizes(x.shape, counted).astype(np.float32))
    program.spread(_avg_pool, y.size, x, y, divisors, y.size, x.shape[3], *gathering(program, x.shape, window)[:4])


@launches("avg_pool_backward")
def avg_pool_backward(
    program: Program, g: DeviceArray, dx: DeviceArray, *, size: Pair, counted: Margins, **attrs: Any
) -> None:
    window = Window(**attrs)
    divisors = program.constant(window.sizes(dx.shape, counted).astype(np.float32))
    layout = readers(program, window.sources(dx.shape), math.prod(size))
    program.spread(_avg_pool_backward, dx.size, g, dx, divisors, dx.size, dx.shape[3], *layout)
