"""Kernels of integer convolution and mean pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.conv import split_window
from minqat.kernels.cuda.conv import GATHER_CODES, chunks, gathering
from minqat.kernels.cuda.integer.dense import linear_jobs
from minqat.kernels.cuda.integer.requantize import requantizer_table, shifted
from minqat.kernels.cuda.intrinsics import split
from minqat.kernels.cuda.kernel import Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import position
from minqat.ops.conv import groups_of
from minqat.ops.windows import Margins, Window


@launches("int_conv")
def conv(program: Program, x: DeviceArray, y: DeviceArray, **constants: Any) -> None:
    (window, of_linear), weight = split_window(constants), constants["weight"].shape
    layout, zero = gathering(program, x.shape, window, groups_of(weight)), constants["grids"][0].zero_point[0]
    add_linear = linear_jobs(program, **of_linear)
    for images, rows, part in chunks(program, x, y, weight):
        program.spread(GATHER_CODES, rows.size, images, rows, zero, True, rows.size, *layout)
        add_linear(rows, part)


@Kernel
def _int_avg_pool(
    block: int, x: Shorts, y: ShortsOut, multipliers: Longs, requantizer: Longs, zero: int, size: int, channels: int,
    sources: Ints, windows: int, taps: int, pixels: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        rest, channel = split(at, channels)
        sample, window = split(rest, windows)
        total = 0
        for tap in range(window * taps, (window + 1) * taps):
            total += x[(sample * pixels + sources[tap]) * channels + channel] - zero if sources[tap] >= 0 else 0
        y[at] = shifted(total * multipliers[window], requantizer)


@launches("int_avg_pool")
def avg_pool(
    program: Program, x: DeviceArray, y: DeviceArray, *, grids: Sequence[QParams], out: QParams, multiplier: Array,
    shift: Array, counted: Margins, **window: Any,
) -> None:  # fmt: skip
    constants = map(program.constant, (np.full(math.prod(y.shape[1:3]), multiplier), requantizer_table(out, 1, shift)))
    layout = gathering(program, x.shape, Window(**window))[:4]
    program.spread(_int_avg_pool, y.size, x, y, *constants, grids[0].zero_point[0], y.size, x.shape[3], *layout)
