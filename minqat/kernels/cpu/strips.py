"""Run a convolution a *strip* at a time: a few lines of one image's result.

The lines that a strip reads are *staged*: copied beside their padding, in the form that the product takes. Each *panel*
of output channels is then multiplied and finished, and the ops that were fused in *follow* while the strip is in cache.
A linear layer is the convolution of an image that is one pixel wide. All distances are in bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array, Shape
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Codes,
    Longs,
    convert,
    invoke,
    item_size,
    load,
    offset,
    pointing,
    read,
    splat,
    store,
)
from minqat.kernels.cpu.program import Program
from minqat.kernels.primitives import LANES, inline
from minqat.ops.windows import NO_MARGINS, Window

_BLOCK = 240  # windows at most, whose sums for one panel stay in the first cache
_STRIP_BYTES = 96 << 10  # of input and result, to stay in the second
# In int32: a block's sums, with a tile of AMX to spare, and then its totals in int64.
TOTALS_AT = (_BLOCK + 16) * 2 * LANES
_SUMS_ROOM = 3 * TOTALS_AT
POINTWISE = Window((1, 1), (1, 1), NO_MARGINS, (1, 1))


class Stage(NamedTuple):
    """How lines are staged, counted in values. As a byte, a value or the padding becomes (value + add) >> down."""

    routine: int
    height: int
    line: int
    left: int
    right: int
    padding: int
    add: int = 0
    down: int = 0
    target: int = 0  # where in the staging room, in bytes
    partner: int = 0  # see `pair_lines`


_STAGE_FIELDS = len(Stage._fields)


class Panel(NamedTuple):
    """One product, and what is done with its sums. See `indexed`."""

    product: int
    start: int  # added to every row's place
    steps: int
    depth: int
    weights: int
    initial: int
    finish: int  # (constants, sums, the result at this panel's column, each row's place from there, rows, columns)
    constants: int
    column: int
    columns: int


class Follower(NamedTuple):
    """An op that works value by value, in place on the result. Its other operand is laid out alike."""

    routine: int
    constants: int
    other: int


class Job(NamedTuple):
    stages: int  # a table's address and its length, as are the next two pairs
    stage_count: int
    panels: int
    panel_count: int
    followers: int
    follower_count: int
    rows: int  # where each of a strip's windows starts
    targets: int  # and where its result goes, in values
    height: int  # of the result, in lines
    width: int  # windows in a line
    lines: int  # in a strip
    stride: int  # of the windows, in lines
    above: int
    span: int  # lines that one window covers
    x_line: int
    x_image: int
    y_line: int
    y_image: int
    y_item: int
    y_row: int  # in values


@inline
def _fill(staged: Codes, start: int, stop: int, value: int) -> None:
    for i in range(start, stop, LANES):
        store(staged, i, convert(splat(value), staged), LANES)


@inline
def _put(staged: Codes, at: int, values: Any, stage: Stage) -> None:
    if item_size(staged) == 1:
        store(staged, at, convert((convert(values, np.int16) + stage.add) >> stage.down, staged), LANES)
    else:
        store(staged, at, convert(values, staged), LANES)


@Kernel
def pad_lines(fields: Longs, image: Codes, staged: Codes, top: int, lines: int) -> None:
    """It writes whole vectors, in order, so what passes the end of one run is replaced by the next."""
    stage = read(Stage, fields, 0)
    padding, pitch = (stage.padding + stage.add) >> stage.down, stage.left + stage.line + stage.right
    start, stop = max(top, 0), min(top + lines, stage.height)
    together, done = max(stop - start, 1) if pitch == stage.line else 1, 0
    for line in range(start, stop, together):
        at, size = (line - top) * pitch + stage.left, together * stage.line
        _fill(staged, done, at, padding)
        source, whole = offset(image, line * stage.line), size & -LANES
        for i in range(0, whole, LANES):
            _put(staged, at + i, load(source, i, LANES), stage)
        if whole < size:
            _put(staged, at + whole, load(source, whole, size - whole), stage)
        done = at + size
    _fill(staged, done, lines * pitch, padding)


@Kernel
def pair_lines(fields: Longs, _: int, words: Codes, top: int, lines: int) -> None:
    """Join each int16 of the stage before with the one that lies `partner` further on, as a word.

    That stage lies `target` bytes before this one. Only every `height`-th line is read as words.
    """
    stage = read(Stage, fields, 0)
    shorts = offset(pointing(words, np.uint16), -stage.target // 2)
    together = lines if stage.height == 1 else 1
    for line in range(0, lines, together * stage.height):
        for i in range(line * stage.line, (line + together) * stage.line, LANES):
            low, high = load(shorts, i, LANES), load(shorts, i + stage.partner, LANES)
            store(words, i, convert(low, np.int32) | (convert(high, np.int32) << 16), LANES)


@inline
def staged_strip(job: Job, image: int, staged: int, line: int, lines: int) -> int:
    """Stage what these lines of the result read, if it must be. Gives where their first window starts."""
    top = line * job.stride - job.above
    for number in range(job.stage_count):
        own = offset(pointing(job.stages, np.int64), number * _STAGE_FIELDS)
        stage = read(Stage, own, 0)
        invoke(stage.routine, (own, image, staged + stage.target, top, (lines - 1) * job.stride + job.span))
    return staged if job.stage_count else image + top * job.x_line


@Kernel
def run_strips(fields: Longs, x: int, y: int, staged: int, sums: int, first: int, last: int) -> None:
    job = read(Job, fields, 0)
    rows, targets = pointing(job.rows, np.int64), pointing(job.targets, np.int64)
    strips, panels = (job.height + job.lines - 1) // job.lines, pointing(job.panels, np.int64)
    image, line = first // strips, first % strips * job.lines
    for _ in range(first, last):
        lines, at = min(job.lines, job.height - line), image * job.y_image + line * job.y_line
        a = staged_strip(job, x + image * job.x_image, staged, line, lines)
        for row in range(0, lines * job.width, _BLOCK):
            count = min(_BLOCK, lines * job.width - row)
            for number in range(job.panel_count):
                panel = read(Panel, panels, number)
                right = panel.steps, panel.depth, panel.weights, panel.initial
                invoke(panel.product, (a + panel.start, offset(rows, row), count, *right, sums))
                result = y + at + panel.column * job.y_item
                invoke(panel.finish, (panel.constants, sums, result, offset(targets, row), count, panel.columns))
        column, end = read(Panel, panels, 0).column, read(Panel, panels, job.panel_count - 1)
        count, size, at = lines * job.width, end.column + end.columns - column, at + column * job.y_item
        count, size = (1, count * size) if size == job.y_row else (count, size)
        for number in range(job.follower_count):
            follower, row = read(Follower, pointing(job.followers, np.int64), number), job.y_row
            operands = y + at, follower.other + at, y + at
            invoke(follower.routine, (follower.constants, *operands, count, size, row, 1, row, 1, row))
        image, line = (image + 1, 0) if line + lines == job.height else (image, line + lines)


class Geometry(NamedTuple):
    """Where the windows of some images lie. Distances count the values of a staged image."""

    images: Shape
    window: Window
    down: int
    across: int

    @staticmethod
    def of(images: Shape, window: Window) -> Geometry:
        """Strips are cut across lines, so the images are first seen in the shape that has the most."""
        (down, across), (batch, height, width, channels) = window.counts(images), images
        if window.taps == 1 and window[1:3] == POINTWISE[1:3]:
            return Geometry((1, batch * height * width, 1, channels), POINTWISE, batch * height * width, 1)
        if height == down == window.kernel[0] == 1 and not window.padding[0]:
            margins = window.padding[1], 0, window.padding[3], 0
            upright = Window(window.kernel[::-1], window.stride[::-1], margins, window.dilation[::-1])
            return Geometry((batch, width, 1, channels), upright, across, 1)
        return Geometry(images, window, down, across)

    @property
    def pitch(self) -> int:
        """From one line to the next."""
        return (self.window.padding[1] + self.images[2] + self.window.padding[3]) * self.images[3]

    @property
    def span(self) -> int:
        return (self.window.kernel[0] - 1) * self.window.dilation[0] + 1

    def taps(self) -> Array:
        """(rows, columns) of a window: how far each tap lies from the first."""
        down, across = (np.arange(size) * gap for size, gap in zip(self.window.kernel, self.window.dilation))
        return down[:, None] * self.pitch + across * self.images[3]

    def starts(self, lines: int) -> Array:
        """(lines, across): how far each window of a strip lies from the first."""
        down, across = (np.arange(size) * step for size, step in zip((lines, self.across), self.window.stride))
        return down[:, None] * self.pitch + across * self.images[3]

    def results(self, y: Array, fold: int = 1) -> Array:
        """A result as (images, lines, windows, channels), with `fold` windows as one."""
        return y.reshape(self.images[0], self.down, self.across // fold, -1)

    def staged_size(self, lines: int) -> int:
        return ((lines - 1) * self.window.stride[0] + self.span) * self.pitch

    def padding_stage(self, source: np.dtype, staged: np.dtype, padding: int) -> Stage:
        _, height, width, channels = self.images
        margins = self.window.padding[1] * channels, self.window.padding[3] * channels
        return Stage(pad_lines.compiled(source, staged).address, height, width * channels, *margins, padding)

    def strip_lines(self, bytes_a_line: int, weight_bytes: int) -> int:
        """Every strip reads all the weights, so large ones are worth a strip as large. Strips come out even."""
        lines = max(1, min(max(_STRIP_BYTES, weight_bytes // 2) // bytes_a_line, 4 * _BLOCK // self.across))
        lines = -(-self.down // -(-self.down // lines))
        return min(self.down, lines if self.across > 1 else -(-lines // 24) * 24)  # whole tiles


class Strips:
    """A convolution that is ready to run on any images of one geometry.

    `rows` is (lines of a strip, windows of a line). `y` is a view of a result as (images, lines, windows, channels).
    """

    def __init__(
        self, program: Program, geometry: Geometry, rows: Array, stages: Sequence[Stage], staged_bytes: int,
        x_item: int, y: Array, followers: Sequence[Follower] = (),
    ) -> None:  # fmt: skip
        (lines, width), (_, height, *pixels), window = rows.shape, geometry.images, geometry.window
        targets = (np.arange(lines)[:, None] * y.strides[1] + np.arange(width) * y.strides[2]) // y.itemsize
        x_line, self._program, self._staged_bytes = math.prod(pixels) * x_item, program, staged_bytes
        self.count = len(y) * -(-geometry.down // lines)
        self._job = Job(
            stages=program.table(stages), stage_count=len(stages), panels=0, panel_count=0,
            followers=program.table(followers), follower_count=len(followers),
            rows=program.table(rows), targets=program.table(targets), height=geometry.down, width=width, lines=lines,
            stride=window.stride[0], above=window.padding[0], span=geometry.span,
            x_line=x_line, x_image=height * x_line,
            y_line=y.strides[1], y_image=y.strides[0], y_item=y.itemsize, y_row=y.shape[3],
        )  # fmt: skip

    def arguments(self, panels: Sequence[tuple[int, ...]]) -> tuple[Array, Array, Array]:
        """For `run_strips`: the job of these panels, and rooms of its own for staging and for sums."""
        job = self._job._replace(panels=self._program.table(panels), panel_count=len(panels))
        return np.array(job), self._program.scratch(self._staged_bytes, np.uint8), self._program.scratch(_SUMS_ROOM)

    def add(self, panels: Sequence[Panel], x: Array, y: Array, work: int) -> None:
        """Threads share the strips or, if those are too few to share evenly, the output channels."""
        program = self._program
        firsts = [i for i, panel in enumerate(panels) if not i or panel.column != panels[i - 1].column]
        by_strip = self.count % program.threads == 0 or self.count >= min(len(firsts), 4 * program.threads)
        for part in program.parts(self.count if by_strip else len(firsts), work):
            own = panels if by_strip else panels[firsts[part.start] : [*firsts, None][part.stop]]
            (job, *rooms), strips = self.arguments(own), part if by_strip else range(self.count)
            program.add(run_strips, job, x, y, *rooms, strips.start, strips.stop)
