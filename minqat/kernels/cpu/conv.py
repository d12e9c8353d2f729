"""Kernels of convolution and of `take`. A few windows at a time are gathered, and multiplied while they are in cache.

A gathered row is in the order of memory, tap after tap, so the weight's rows are first put in that order too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array, Shape
from minqat.formats.qparams import QParams
from minqat.kernels.cpu.dense import apply_weight, panel_width, transpose_each, weight_gradient
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Ints, Items, load, offset, present, splat, store
from minqat.kernels.cpu.matmul import product_of
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import ZERO
from minqat.kernels.primitives import LANES, fma
from minqat.ops.conv import groups_of
from minqat.ops.grid import channel_layout
from minqat.ops.windows import Pair, Window

_BLOCK_BYTES, _ROWS = 1 << 17, 48  # a block has a multiple of this many windows


@Kernel
def gather_rows(
    x: Items, rows: Items, fill: int, start: int, count: int, sources: Ints, windows: int, taps: int, pixels: int,
    groups: int, channels: int, row_size: int,
) -> None:  # fmt: skip
    """`count` windows of the batch from `start`, as (count, groups, row_size). Items are codes, or floats' bits."""
    for at in range(count):
        sample, window = divmod(start + at, windows)
        for group in range(groups):
            for tap in range(taps):
                source = sources[window * taps + tap]
                row = offset(rows, (at * groups + group) * row_size + tap * channels)
                pixel = offset(x, ((sample * pixels + source) * groups + group) * channels)
                whole = 0 if source < 0 else channels - channels % LANES
                for i in range(0, whole, LANES):
                    store(row, i, load(pixel, i, LANES), LANES)
                for i in range(whole, channels):
                    row[i] = fill if source < 0 else pixel[i]


@Kernel
def _scatter_rows(
    rows: Floats, dx: Floats, start: int, count: int, sources: Ints, windows: int, taps: int, pixels: int, groups: int,
    channels: int,
) -> None:  # fmt: skip
    """Add each tap of these rows to the pixel that it came from."""
    for at in range(count):
        sample, window = divmod(start + at, windows)
        for group in range(groups):
            for tap in range(taps):
                source = sources[window * taps + tap]
                row = offset(rows, ((at * groups + group) * taps + tap) * channels)
                pixel = offset(dx, ((sample * pixels + source) * groups + group) * channels)
                for i in range(0, channels if source >= 0 else 0, LANES):
                    store(pixel, i, load(pixel, i, channels - i) + load(row, i, channels - i), channels - i)


class Layout(NamedTuple):
    """The arguments by which a kernel finds each tap's channels. Those count one group's."""

    sources: Array
    windows: int
    taps: int
    pixels: int
    groups: int
    channels: int

    @staticmethod
    def of(images: Shape, window: Window, groups: int = 1) -> Layout:
        sources = window.sources(images)
        return Layout(sources, len(sources), window.taps, images[1] * images[2], groups, images[3] // groups)

    @property
    def row(self) -> int:
        return self.taps * self.channels

    def blocks(self, program: Program, by_window: Array) -> tuple[Array, list[tuple[int, Array]]]:
        """Room for a block's rows; then each block's first window, and its part of a result or of its gradient."""
        size = _ROWS * max(1, _BLOCK_BYTES // (_ROWS * self.groups * self.row * by_window.itemsize))
        flat = by_window.reshape(-1, by_window.shape[-1])
        room = program.scratch(min(size, len(flat)) * self.groups * (self.row + 1), by_window.dtype)
        return room, [(start, flat[start : start + size]) for start in range(0, len(flat), size)]


def clear(program: Program, x: Array) -> None:
    copy(program, np.zeros((), x.dtype), x)


def is_depthwise(layout: Layout, weight: Shape) -> bool:
    return layout.channels == weight[-2] == 1


@Kernel
def _depthwise(
    x: Floats, weight: Floats, bias: Floats, y: Floats, batch: int, sources: Ints, windows: int, taps: int, pixels: int,
    channels: int,
) -> None:  # fmt: skip
    """The weight is (taps, channels), here and in its gradients."""
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            n = channels - i
            sums = load(bias, i, n) if present(bias) else splat(ZERO)
            for tap in range(taps):
                source = sources[window * taps + tap]
                if source >= 0:
                    values = load(x, (sample * pixels + source) * channels + i, n)
                    sums = fma(values, load(weight, tap * channels + i, n), sums)
            store(y, at * channels + i, sums, n)


@Kernel
def _depthwise_backward(
    g: Floats, other: Floats, total: Floats, of_weight: int, batch: int, sources: Ints, windows: int, taps: int,
    pixels: int, channels: int,
) -> None:  # fmt: skip
    """Adds to the gradient of the input, given the weight as `other`, or to that of the weight, given the input."""
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for tap in range(taps):
            source = sources[window * taps + tap]
            if source >= 0:
                pixel = sample * pixels + source
                factors = offset(other, (pixel if of_weight else tap) * channels)
                sums = offset(total, (tap if of_weight else pixel) * channels)
                for i in range(0, channels, LANES):
                    n = channels - i
                    store(sums, i, fma(load(g, at * channels + i, n), load(factors, i, n), load(sums, i, n)), n)


def _by_tap(program: Program, weight: Array, layout: Layout) -> Array:
    """A depthwise weight as (taps, channels), and any other with its rows in the order of gathered ones."""
    if layout.taps == 1:
        return weight
    reordered, inputs = (
        program.scratch(weight.size),
        layout.groups if is_depthwise(layout, weight.shape) else layout.channels,
    )
    program.add(transpose_each, weight, reordered, weight.size // (inputs * layout.taps), inputs, layout.taps)
    return reordered


@launches("conv", "grouped_conv")
def conv(program: Program, x: Array, weight: Array, bias: Array | None, y: Array, **window: Any) -> None:
    layout = Layout.of(x.shape, Window(**window), groups_of(weight.shape))
    by_tap, outputs, panel = _by_tap(program, weight, layout), weight.shape[-2], panel_width(weight.shape)
    if is_depthwise(layout, weight.shape):
        program.add(_depthwise, x, by_tap, bias, y, len(x), *layout[:5])
        return
    packed, (rows, blocks) = program.scratch(weight.size), layout.blocks(program, y)
    program.add(transpose_each, by_tap, packed, layout.groups * outputs // panel, panel, layout.row)
    for start, part in blocks:
        program.add(gather_rows, x.view(np.int32), rows, 0, start, len(part), *layout, layout.row)
        sizes = len(part), layout.groups, layout.row, outputs, panel
        program.add(apply_weight, product_of(), rows, packed, bias, part, *sizes)


@launches("conv_backward_input")
def conv_backward_input(program: Program, g: Array, weight: Array, dx: Array, *, size: Pair, **window: Any) -> None:
    layout = Layout.of(dx.shape, Window(**window), groups_of(weight.shape))
    by_tap = _by_tap(program, weight, layout)
    clear(program, dx)
    if is_depthwise(layout, weight.shape):
        program.add(_depthwise_backward, g, by_tap, dx, False, len(g), *layout[:5])
        return
    rows, blocks = layout.blocks(program, g)
    for start, part in blocks:
        sizes = len(part), layout.groups, weight.shape[-2], layout.row, layout.row
        program.add(apply_weight, product_of(), part, by_tap, None, rows, *sizes)
        program.add(_scatter_rows, rows, dx, start, len(part), *layout)


@launches("conv_backward_weight")
def conv_backward_weight(program: Program, g: Array, x: Array, dw: Array, *, shape: Shape, **window: Any) -> None:
    layout = Layout.of(x.shape, Window(**window), groups_of(shape))
    if is_depthwise(layout, shape):
        clear(program, by_tap := np.empty((layout.taps, layout.groups), np.float32))
        program.add(_depthwise_backward, g, x, by_tap, True, len(g), *layout[:5])
        program.add(transpose_each, by_tap, dw, 1, *by_tap.shape)
        return
    sums, (rows, blocks) = program.scratch(dw.size), layout.blocks(program, g)
    for start, part in blocks:
        program.add(gather_rows, x.view(np.int32), rows, 0, start, len(part), *layout, layout.row)
        program.add(weight_gradient, product_of(), part, rows, sums, len(part), layout.groups, *shape[-2:], start > 0)
    program.add(transpose_each, sums, dw, dw.size // layout.row, layout.taps, layout.channels)


def _along(shape: Shape, axis: int, indices: Array) -> tuple[int, Layout]:
    """`take` gathers windows of one tap. Gives their count too."""
    outer, size, inner = channel_layout(shape, (axis, axis + 1))
    return outer * len(indices), Layout(indices.astype(np.int32), len(indices), 1, size, 1, inner)


@launches("take", "int_take")
def take(
    program: Program, x: Array, y: Array, *, axis: int, indices: Array, grids: object = None, out: QParams | None = None
) -> None:
    count, layout = _along(x.shape, axis, indices)
    items = [each.view(f"i{each.itemsize}") for each in (x, y)]
    program.add(
        gather_rows,
        *items,
        out.zero_point[0] - out.qmin * (y.dtype == np.uint8) if out else 0,
        0,
        count,
        *layout,
        layout.row,
    )


@launches("take_backward")
def take_backward(program: Program, g: Array, dx: Array, *, axis: int, indices: Array, size: int) -> None:
    count, layout = _along(dx.shape, axis, indices)
    clear(program, dx)
    program.add(_scatter_rows, g, dx, 0, count, *layout)
