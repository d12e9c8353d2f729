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
from minqat.kernels.cuda.integer import tensor_cores
from minqat.kernels.cuda.integer.dense import linear_jobs
from minqat.kernels.cuda.integer.products import Product, by_term, output_code
from minqat.kernels.cuda.integer.requantize import requantizer_table, shifted
from minqat.kernels.cuda.intrinsics import offset, split
from minqat.kernels.cuda.kernel import Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import position
from minqat.ops.windows import Margins, Window

_FEWEST_OUTPUTS = 8  # of a group, for the tensor cores: one instruction makes that many columns


@Kernel
def _int_conv_direct(
    block: int, x: Shorts, weight: Ints, requantizers: Longs, y: ShortsOut, size: int, outputs: int, zero: int,
    sources: Ints, windows: int, taps: int, pixels: int, groups: int, channels: int,
) -> None:  # fmt: skip
    """A thread for each output. The weight is (taps, channels, groups * outputs), so a warp reads a run of it."""
    at, columns = position(block), groups * outputs
    if at < size:
        rest, column = split(at, columns)
        sample, window = split(rest, windows)
        x, total = offset(x, (sample * pixels * groups + split(column, outputs)[0]) * channels), 0
        for tap in range(taps):
            pixel = sources[window * taps + tap]
            for channel in range(channels):
                code = zero if pixel < 0 else x[pixel * groups * channels + channel]
                total += code * weight[(tap * channels + channel) * columns + column]
        y[at] = output_code(total, column, requantizers)


@launches("int_conv")
def conv(program: Program, x: DeviceArray, y: DeviceArray, **constants: Any) -> None:
    window, of_linear = split_window(constants)
    product = Product(**of_linear)
    layout, zero = gathering(program, x.shape, window, product.groups), product.source.zero_point[0]
    if not program.backend.use_tensor_cores:
        add_linear = linear_jobs(program, product)
        for images, rows, part in chunks(program, x, y, product.centred.shape):
            program.spread(GATHER_CODES, rows.size, images, rows, zero, True, rows.size, *layout)
            add_linear(rows, part)
    elif tensor_cores.takes(product) and (product.groups == 1 or product.outputs >= _FEWEST_OUTPUTS):
        tensor_cores.add_convolution(program, product, x, y, *layout)
    else:  # depthwise, or of more than 8 bits
        weight = by_term(product.centred.reshape(-1, product.inputs), narrow=False)
        arrays = x, program.constant(weight), program.constant(product.requantizers(0)), y
        program.spread(_int_conv_direct, y.size, *arrays, y.size, product.outputs, zero, *layout)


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
