"""Kernels of integer convolution and mean pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.ops.conv import split_window
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.kernels.cpu.conv import Layout, gather_rows, is_depthwise
from minqat.kernels.cpu.integer.dense import linear_calls
from minqat.kernels.cpu.integer.requantize import (
    NARROW,
    group_requantizers,
    load_requantizers,
    read_requantizer,
    requantize,
    requantizer_table,
    shifted,
)
from minqat.kernels.cpu.lanes import Ints, Items, Longs, Shorts, convert, load, offset, splat, store
from minqat.kernels.cpu.program import Kernel, Program, launches
from minqat.kernels.primitives import LANES
from minqat.ops.conv import groups_of
from minqat.ops.windows import Margins, Window


@Kernel
def _depthwise(
    x: Shorts, weight: Ints, bias: Ints, requantizers: Items, y: Shorts, zero: int, batch: int, sources: Ints,
    windows: int, taps: int, pixels: int, channels: int,
) -> None:  # fmt: skip
    """The weight is (taps, channels), and the sums fit int32."""
    for sample in range(batch):
        for i in range(0, channels, LANES):
            n, image = channels - i, offset(x, sample * pixels * channels + i)
            requantizer = load_requantizers(requantizers, i, channels, n)
            for window in range(windows):
                sums = load(bias, i, n)
                for tap in range(taps):
                    source = sources[window * taps + tap]
                    if source >= 0:
                        codes = convert(load(image, source * channels, n), np.int32)
                        sums += (codes - zero) * load(weight, tap * channels + i, n)
                codes = requantize(convert(sums, requantizers), requantizer)
                store(y, (sample * windows + window) * channels + i, codes, n)


@launches("int_conv")
def conv(program: Program, x: Array, y: Array, **constants: Any) -> None:
    (window, of_linear), weight, (source,) = split_window(constants), constants["weight"], constants["grids"]
    layout, zero = Layout.of(x.shape, window, groups_of(weight.shape)), source.zero_point[0]
    if is_depthwise(layout, weight.shape):
        centred, bias = centred_weight(weight, constants.get("weight_zero")), constants.get("bias", 0)
        if (bound := accumulator_bound(source, centred, bias)).max() < NARROW:
            by_tap = np.ascontiguousarray(centred.reshape(-1, layout.taps).T, np.int32)
            requantizers = requantizer_table(constants["out"], constants["multiplier"], constants["shift"], bound)
            biases = np.full(bound.shape, bias, np.int32)
            program.add(_depthwise, x, by_tap, biases, requantizers, y, zero, len(x), *layout[:5])
            return
    add_linear, (rows, blocks) = linear_calls(program, **of_linear), layout.blocks(program, y)
    for start, part in blocks:  # a row is made even by a value that meets a weight of zero
        program.add(gather_rows, x, rows, zero, start, len(part), *layout, layout.row + layout.row % 2)
        add_linear(rows, part, len(part))


@Kernel
def _avg_pool(
    x: Shorts, y: Shorts, multipliers: Longs, requantizer_fields: Longs, zero: int, batch: int, channels: int,
    sources: Ints, windows: int, taps: int, pixels: int,
) -> None:  # fmt: skip
    requantizer = read_requantizer(requantizer_fields, 0)
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            sums, n = splat(0), channels - i
            for tap in range(window * taps, (window + 1) * taps):
                if sources[tap] >= 0:
                    sums += convert(load(x, (sample * pixels + sources[tap]) * channels + i, n), np.int64) - zero
            store(y, at * channels + i, shifted(sums * multipliers[window], requantizer), n)


@launches("int_avg_pool")
def avg_pool(
    program: Program, x: Array, y: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array,
    counted: Margins, **window: Any,
) -> None:  # fmt: skip
    layout = Layout.of(x.shape, Window(**window))
    constants = np.full(layout.windows, multiplier), group_requantizers(out, 1, np.array(1), shift)
    program.add(_avg_pool, x, y, *constants, grids[0].zero_point[0], len(x), x.shape[3], *layout[:4])
