"""Kernels of the ops by which files of format version 1 hold convolution and pooling."""

from __future__ import annotations

from typing import Any

from minqat.formats.qparams import QParams
from minqat.integer.ops.patches import patch_sources
from minqat.kernels.cuda.intrinsics import split
from minqat.kernels.cuda.kernel import Ints, Kernel, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import position
from minqat.kernels.formulas import larger


@Kernel
def _int_patches(
    block: int, x: Shorts, y: ShortsOut, sources: Ints, padding: int,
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
def _int_row_max(block: int, x: Shorts, y: ShortsOut, rows: int, width: int) -> None:
    row = position(block)
    if row < rows:
        best = x[row * width]
        for i in range(1, width):
            best = larger(best, x[row * width + i])
        y[row] = best


@launches("int_patches")
def patches(program: Program, x: DeviceArray, y: DeviceArray, *, grids: object, out: QParams, **window: Any) -> None:
    (_, channels, height, width), area = x.shape, y.shape[4]
    sources = program.constant(patch_sources((height, width), **window))
    sizes = y.size, channels, height * width, y.shape[1] * y.shape[2], area
    program.spread(_int_patches, y.size, x, y, sources, out.zero_point[0], *sizes)


@launches("int_row_max")
def row_max(program: Program, x: DeviceArray, y: DeviceArray, **grids: object) -> None:
    program.spread(_int_row_max, y.size, x, y, y.size, x.shape[-1])
