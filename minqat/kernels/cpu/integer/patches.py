"""Kernels of the ops by which files of format version 1 hold convolution and pooling."""

from __future__ import annotations

from typing import Any

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.patches import patch_sources
from minqat.kernels.cpu.integer.codes import launches_in_shorts
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Ints, Shorts, offset
from minqat.kernels.cpu.program import Program
from minqat.kernels.formulas import larger


@Kernel
def _patches(
    zero: int, x: Shorts, y: Shorts, sources: Ints, batch: int, channels: int, pixels: int, windows: int, area: int
) -> None:
    for sample in range(batch):
        image = offset(x, sample * channels * pixels)
        for window in range(windows):
            row = offset(y, (sample * windows + window) * channels * area)
            for place in range(area):
                source = sources[window * area + place]
                for channel in range(channels):
                    row[channel * area + place] = zero if source < 0 else image[channel * pixels + source]


@Kernel
def _row_max(x: Shorts, y: Shorts, rows: int, width: int) -> None:
    for row in range(rows):
        best = x[row * width]
        for i in range(1, width):
            best = larger(best, x[row * width + i])
        y[row] = best


@launches_in_shorts("int_patches")
def patches(program: Program, x: Array, y: Array, *, grids: object, out: QParams, **window: Any) -> None:
    (batch, channels, height, width), area = x.shape, y.shape[4]
    sources, sizes = patch_sources((height, width), **window), (height * width, y.shape[1] * y.shape[2], area)
    program.add(_patches, out.zero_point[0], x, y, sources, batch, channels, *sizes)


launches_in_shorts("int_row_max")(lambda program, x, y, grids, out: program.add(_row_max, x, y, y.size, x.shape[-1]))
