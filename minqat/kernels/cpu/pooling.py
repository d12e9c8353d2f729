"""Kernels of pooling. A vector holds neighbouring channels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array, Shape
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Ints, Items, load, offset, splat, store
from minqat.kernels.cpu.movement import clear
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import ZERO, larger
from minqat.kernels.primitives import LANES, where
from minqat.ops.windows import Margins, Pair, Window, without_padding


class Layout(NamedTuple):
    """The arguments by which a kernel finds each tap's pixel."""

    sources: Array
    windows: int
    taps: int
    pixels: int

    @staticmethod
    def of(images: Shape, window: Window) -> Layout:
        sources = window.sources(images)
        return Layout(sources, len(sources), window.taps, images[1] * images[2])


@Kernel
def _max_pool(
    x: Items, y: Items, batch: int, channels: int, sources: Ints, windows: int, taps: int, pixels: int
) -> None:
    """No source is padding."""
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            image, n = offset(x, sample * pixels * channels + i), channels - i
            best = load(image, sources[window * taps] * channels, n)
            for tap in range(window * taps + 1, (window + 1) * taps):
                best = larger(best, load(image, sources[tap] * channels, n))
            store(y, at * channels + i, best, n)


@Kernel
def _max_pool_backward(
    g: Floats, x: Floats, y: Floats, dx: Floats, batch: int, channels: int, sources: Ints, windows: int, taps: int,
    pixels: int,
) -> None:  # fmt: skip
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            n = channels - i
            unclaimed, best = load(g, at * channels + i, n), load(y, at * channels + i, n)
            for tap in range(window * taps, (window + 1) * taps):
                if sources[tap] >= 0:
                    pixel = (sample * pixels + sources[tap]) * channels + i
                    values = load(x, pixel, n)
                    claims = (values == best) | (values != values)
                    store(dx, pixel, load(dx, pixel, n) + where(claims, unclaimed, ZERO), n)
                    unclaimed = where(claims, ZERO, unclaimed)


@launches("max_pool", "int_max_pool")
def max_pool(program: Program, x: Array, y: Array, *, grids: object = None, out: object = None, **window: Any) -> None:
    sources, *sizes = Layout.of(x.shape, Window(**window))
    program.add(_max_pool, x, y, len(x), x.shape[3], without_padding(sources), *sizes)


@launches("max_pool_backward")
def max_pool_backward(program: Program, g: Array, x: Array, y: Array, dx: Array, **window: Any) -> None:
    clear(program, dx)
    program.add(_max_pool_backward, g, x, y, dx, len(x), x.shape[3], *Layout.of(x.shape, Window(**window)))


@Kernel
def _avg_pool(
    x: Floats, y: Floats, divisors: Floats, batch: int, channels: int, sources: Ints, windows: int, taps: int,
    pixels: int,
) -> None:  # fmt: skip
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            sums = splat(ZERO)
            for tap in range(window * taps, (window + 1) * taps):
                if sources[tap] >= 0:
                    sums += load(x, (sample * pixels + sources[tap]) * channels + i, channels - i)
            store(y, at * channels + i, sums / divisors[window], channels - i)


@Kernel
def _avg_pool_backward(
    g: Floats, dx: Floats, divisors: Floats, batch: int, channels: int, sources: Ints, windows: int, taps: int,
    pixels: int,
) -> None:  # fmt: skip
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            share = load(g, at * channels + i, channels - i) / divisors[window]
            for tap in range(window * taps, (window + 1) * taps):
                if sources[tap] >= 0:
                    pixel = (sample * pixels + sources[tap]) * channels + i
                    store(dx, pixel, load(dx, pixel, channels - i) + share, channels - i)


def _averaging(images: Shape, counted: Margins, window: Window) -> tuple[Any, ...]:
    return window.sizes(images, counted).astype(np.float32), images[0], images[3], *Layout.of(images, window)


@launches("avg_pool")
def avg_pool(program: Program, x: Array, y: Array, *, counted: Margins, **window: Any) -> None:
    program.add(_avg_pool, x, y, *_averaging(x.shape, counted, Window(**window)))


@launches("avg_pool_backward")
def avg_pool_backward(program: Program, g: Array, dx: Array, *, size: Pair, counted: Margins, **window: Any) -> None:
    clear(program, dx)
    program.add(_avg_pool_backward, g, dx, *_averaging(dx.shape, counted, Window(**window)))
