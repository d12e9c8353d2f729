"""Kernels of convolution and its gradients, on the `indexed` product. None of them stores a patch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array, Shape
from minqat.kernels.cpu import indexed, winograd
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Floats,
    Longs,
    invoke,
    load,
    offset,
    pointing,
    present,
    read,
    splat,
    store,
    whole_vectors,
)
from minqat.kernels.cpu.movement import clear, copy
from minqat.kernels.cpu.pieces import Then, in_pieces, piece_of
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.strips import Geometry, Job, Panel, Stage, Strips, run_strips, staged_strip
from minqat.kernels.formulas import ZERO
from minqat.kernels.primitives import LANES
from minqat.ops.conv import groups_of
from minqat.ops.windows import Pair, Window

_ITEM = 4  # bytes
_WIDTH = LANES * indexed.PANEL_VECTORS
_SUMMED_WINDOWS = 128  # at a time, for a weight's gradient
_ZEROS = np.zeros(_WIDTH, np.float32)


def _unfolded(weight: Array, geometry: Geometry) -> Array:
    """A view of it as (groups, outputs, channels, rows of taps, columns of taps)."""
    return weight.reshape(groups_of(weight.shape), weight.shape[-2], -1, *geometry.window.kernel)


def _is_depthwise(unfolded: Array) -> bool:
    return unfolded.shape[1:3] == (1, 1)


def _by_panel(program: Program, unfolded: Array) -> Iterator[tuple[int, Array, Array]]:
    """Room for a weight's panels: first the whole ones, and then each group's last if it is narrower.

    For each kind: its first column in a group; the room, as (groups, panels, taps down, taps across, channels, whole
    vectors of columns); and a view of the weight's values for it, with `_as_in_weight`'s axes.
    """
    groups, outputs, channels, *kernel = unfolded.shape
    for start, stop in itertools.pairwise(sorted({0, outputs - outputs % _WIDTH, outputs})):
        width = min(_WIDTH, stop - start)
        room = program.scratch((groups, (stop - start) // width, *kernel, channels, whole_vectors(width)))
        part = unfolded[:, start:stop].reshape(
            groups, -1, width, channels, *kernel
        )  # a view, since it only splits an axis
        yield start, room, np.moveaxis(part, 2, -1)


def _as_in_weight(room: Array, width: int) -> Array:
    """(groups, panels, channels, taps down, taps across, columns), in which order copying transposes in registers."""
    return np.moveaxis(room[..., :width], 4, 2)


@Kernel
def _finish(bias: Floats, sums: Floats, y: Floats, targets: Longs, count: int, columns: int) -> None:
    pitch = whole_vectors(columns)
    for i in range(0, columns, LANES):
        start = load(bias, i, columns - i) if present(bias) else splat(ZERO)
        for row in range(count):
            store(y, targets[row] + i, load(sums, row * pitch + i, LANES) + start, columns - i)


def _panels(program: Program, unfolded: Array, bias: Array | None, taps: Array) -> list[Panel]:
    """Pack a weight, whose taps lie so far from a window's start."""
    if depthwise := _is_depthwise(unfolded):
        unfolded = unfolded.swapaxes(0, 1)
    (_, outputs, channels), panels = unfolded.shape[:3], []
    steps, finish = program.table((taps[..., None] + np.arange(channels)) * _ITEM), _finish.compiled().address
    for start, room, values in _by_panel(program, unfolded):
        if (width := values.shape[-1]) % LANES:  # what lay there might be slow to multiply
            clear(program, room)
        copy(program, values, _as_in_weight(room, width))
        product = indexed.define_product("floats", room.shape[-1] // LANES, depthwise).compiled().address
        for group, number in np.ndindex(room.shape[:2]):
            column = group * outputs + start + number * width
            right = steps, taps.size * channels, program.address(room[group, number]), program.address(_ZEROS)
            own_bias = 0 if bias is None else program.address(bias) + column * _ITEM
            first = column if depthwise else group * channels
            panels.append(Panel(product, first * _ITEM, *right, finish, own_bias, column, width))
    return panels


def _stages(geometry: Geometry, always: bool) -> list[Stage]:
    """Floats are padded as their bits."""
    return [geometry.padding_stage(np.dtype(np.int32), np.dtype(np.int32), 0)] * (
        always or any(geometry.window.padding)
    )


def _direct(
    program: Program, geometry: Geometry, taps: Array, unfolded: Array, bias: Array | None, result: Array
) -> Callable[[Array, Array], None]:
    """What adds the call for images of this geometry, and for a result that starts at y and is laid out like this."""
    a_line = (geometry.window.stride[0] * geometry.pitch + result[0, 0].size) * _ITEM
    lines = geometry.strip_lines(a_line, unfolded.nbytes)
    # A depthwise product reads whole vectors, which the staging room has space for.
    stages = _stages(geometry, always=_is_depthwise(unfolded) and len(unfolded) % LANES > 0)
    strips = Strips(
        program, geometry, geometry.starts(lines) * _ITEM, stages, geometry.staged_size(lines) * _ITEM, _ITEM, result
    )
    job, *rooms = strips.arguments(_panels(program, unfolded, bias, taps))
    return lambda x, y: program.add(run_strips, job, x, y, *rooms, 0, strips.count)


@launches("conv", "grouped_conv")
def conv(
    program: Program, x: Array, weight: Array, bias: Array | None, y: Array, then: Then | None = None, **attrs: Any
) -> None:
    window, piece = Window(**attrs), piece_of(y, then)
    if then and winograd.suits(x.shape, weight.shape, window):  # the rounding that follows is far coarser than it is
        run = winograd.convolution(
            program, x.shape, np.moveaxis(weight.reshape(len(weight), -1, 3, 3), 0, 3), bias, y.shape, window.padding
        )
    else:
        geometry = Geometry.of(x[:piece].shape, window)
        run = _direct(
            program, geometry, geometry.taps(), _unfolded(weight, geometry), bias, geometry.results(y[:piece])
        )
    in_pieces(run, x, y, piece, then)


class _Phase(NamedTuple):
    """Along one axis, the pixels that lie `first` past a multiple of the stride, and the taps that read them."""

    first: int
    taps: slice
    reach: Array  # for each of those taps, the window that reads the first such pixel


def _phases(window: Window, axis: int, size: int) -> list[_Phase]:
    kernel, stride, gap, phases = window.kernel[axis], window.stride[axis], window.dilation[axis], []
    for first in range(min(stride, size)):
        reach, misses = np.divmod(first + window.padding[axis] - np.arange(kernel) * gap, stride)
        if not misses.all():
            taps = slice(misses.argmin(), None, stride // math.gcd(stride, gap))
            phases.append(_Phase(first, taps, reach[taps]))
    return phases


def _direct_backward(
    program: Program, g: Array, weight: Array, dx: Array, window: Window
) -> Callable[[Array, Array], None]:
    """The pixels of each phase are a convolution of `g`, with a stride of 1 and some of the taps."""
    forward = Geometry.of(dx.shape, window)
    window, arriving, pixels = forward.window, forward.results(g).shape, dx.reshape(forward.images)
    phases = list(itertools.product(*[_phases(window, axis, forward.images[1 + axis]) for axis in range(2)]))
    unfolded, runs = _unfolded(weight, forward).swapaxes(1, 2), []
    for down, across in phases:
        result = pixels[:, down.first :: window.stride[0], across.first :: window.stride[1]]
        before = [max(0, -phase.reach.min()) for phase in (down, across)]
        spans = [margin + phase.reach.max() + 1 for margin, phase in zip(before, (down, across))]
        after = [
            max(0, size + span - 1 - margin - have)
            for size, span, margin, have in zip(result.shape[1:3], spans, before, arriving[1:3])
        ]
        margins = before[0], before[1], after[0], after[1]
        geometry = Geometry(arriving, Window((spans[0], spans[1]), (1, 1), margins, (1, 1)), *result.shape[1:3])
        taps = geometry.taps()[np.ix_(down.reach + before[0], across.reach + before[1])]
        runs.append(
            (
                _direct(program, geometry, taps, unfolded[..., down.taps, across.taps], None, result),
                down.first,
                across.first,
            )
        )

    def run(g: Array, dx: Array) -> None:
        if len(phases) < math.prod(map(min, window.stride, forward.images[1:3])):  # no window reads some pixels
            clear(program, dx)
        for run_phase, line, column in runs:
            run_phase(g, dx.reshape(forward.images)[:, line:, column:])

    return run


@launches("conv_backward_input")
def conv_backward_input(
    program: Program, g: Array, weight: Array, dx: Array, then: Then | None = None, *, size: Pair, **attrs: Any
) -> None:
    window, piece = Window(**attrs), piece_of(dx, then)
    if winograd.suits(dx.shape, weight.shape, window):
        flipped = weight.reshape(len(weight), -1, 3, 3)[..., ::-1, ::-1].transpose(0, 2, 3, 1)
        above, left, below, right = (2 - margin for margin in window.padding)
        run = winograd.convolution(program, g.shape, flipped, None, dx.shape, (above, left, below, right))
    else:
        run = _direct_backward(program, g[:piece], weight, dx[:piece], window)
    in_pieces(run, g, dx, piece, then)


class _Totals(NamedTuple):
    """One panel of a weight's gradient."""

    product: int
    start: int  # of its group's channels, in bytes
    sums: int
    column: int
    columns: int


@Kernel
def _weight_gradient(
    fields: Longs, x: int, g: Floats, staged: int, right: Floats, places: Longs, count: int, images: int, channels: int
) -> None:
    """A row of the product is one of the `count` places in a window, and its steps are a strip's windows."""
    job = read(Job, fields, 0)
    for image in range(images):
        for line in range(0, job.height, job.lines):
            lines = min(job.lines, job.height - line)
            a, windows = staged_strip(job, x + image * job.x_image, staged, line, lines), lines * job.width
            arriving = offset(g, (image * job.height + line) * job.width * channels)
            for number in range(job.panel_count):
                panel = read(_Totals, pointing(job.panels, np.int64), number)
                pitch = whole_vectors(panel.columns)
                for i in range(0, panel.columns, LANES):
                    for row in range(windows):
                        store(
                            right,
                            row * pitch + i,
                            load(arriving, row * channels + panel.column + i, panel.columns - i),
                            LANES,
                        )
                invoke(panel.product, (a + panel.start, places, count, job.rows, windows, right, 0, panel.sums))


@launches("conv_backward_weight")
def conv_backward_weight(program: Program, g: Array, x: Array, dw: Array, *, shape: Shape, **attrs: Any) -> None:
    if winograd.suits(x.shape, shape, window := Window(**attrs)):
        winograd.weight_gradient(program, g, x, np.moveaxis(dw.reshape(len(dw), -1, 3, 3), 0, 3), window.padding)
        return
    geometry = Geometry.of(x.shape, window)
    unfolded = _unfolded(dw, geometry)
    if depthwise := _is_depthwise(unfolded):
        unfolded = unfolded.swapaxes(0, 1)
    (_, outputs, channels), panels, kinds = unfolded.shape[:3], [], list(_by_panel(program, unfolded))
    for start, room, values in kinds:
        clear(program, room)
        product = indexed.define_product("floats", room.shape[-1] // LANES, depthwise, adds=True).compiled().address
        for group, number in np.ndindex(room.shape[:2]):
            column = group * outputs + start + number * values.shape[-1]
            first = column if depthwise else group * channels
            panels.append(
                _Totals(product, first * _ITEM, program.address(room[group, number]), column, values.shape[-1])
            )
    lines = min(geometry.down, max(1, _SUMMED_WINDOWS // geometry.across))
    stages = _stages(geometry, always=depthwise and outputs % LANES > 0)
    strips = Strips(
        program,
        geometry,
        geometry.starts(lines) * _ITEM,
        stages,
        geometry.staged_size(lines) * _ITEM,
        _ITEM,
        geometry.results(g),
    )
    (job, staged, _), places = strips.arguments(panels), (geometry.taps()[..., None] + np.arange(channels)) * _ITEM
    right = program.scratch(lines * geometry.across * _WIDTH)
    program.add(_weight_gradient, job, x, g, staged, right, places, places.size, geometry.images[0], g.shape[3])
    for _, room, values in kinds:
        copy(program, *[np.moveaxis(view, 5, 3) for view in (_as_in_weight(room, values.shape[-1]), values)])
