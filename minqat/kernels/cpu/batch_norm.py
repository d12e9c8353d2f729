"""Kernels of batch norm."""

from __future__ import annotations

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, as_float, first, load, splat, store, total
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import ONE, ZERO, F
from minqat.kernels.primitives import LANES, fma, sqrt, where
from minqat.ops.grid import channel_layout


@Kernel
def _batch_norm(
    x: Floats, gain: Floats, bias: Floats, running: Floats, training: Floats, y: Floats, moments: Floats,
    batch: int, channels: int, inner: int, epsilon: int,
) -> None:  # fmt: skip
    for channel in range(channels):
        runs = range(channel * inner, batch * channels * inner, channels * inner)
        mean, variance = running[channel], running[channels + channel]
        if training[0]:
            whole, squares = 0.0, 0.0
            for run in runs:
                for i in range(0, inner, LANES):
                    whole += total(load(x, run + i, inner - i))
            mean = F(whole / (batch * inner))
            for run in runs:
                for i in range(0, inner, LANES):
                    centred = where(first(inner - i), load(x, run + i, inner - i) - mean, ZERO)
                    squares += total(centred * centred)
            variance = F(squares / (batch * inner))
        moments[channel], moments[channels + channel] = mean, variance
        factor = gain[channel] / sqrt(variance + as_float(epsilon))
        for run in runs:
            for i in range(0, inner, LANES):
                store(y, run + i, fma(load(x, run + i, inner - i) - mean, factor, bias[channel]), inner - i)


@Kernel
def _batch_norm_backward(
    g: Floats, x: Floats, gain: Floats, moments: Floats, training: Floats, dx: Floats, d_gain: Floats, d_bias: Floats,
    batch: int, channels: int, inner: int, epsilon: int,
) -> None:  # fmt: skip
    for channel in range(channels):
        runs = range(channel * inner, batch * channels * inner, channels * inner)
        mean, inverse = moments[channel], ONE / sqrt(moments[channels + channel] + as_float(epsilon))
        along, plain = splat(ZERO), splat(ZERO)
        for run in runs:
            for i in range(0, inner, LANES):
                arriving = load(g, run + i, inner - i)
                along, plain = fma(arriving, load(x, run + i, inner - i) - mean, along), plain + arriving
        d_gain[channel], d_bias[channel] = total(along) * inverse, total(plain)
        share = training[0] / F(batch * inner)
        shift, tilt, factor = d_bias[channel] * share, d_gain[channel] * share * inverse, gain[channel] * inverse
        for run in runs:
            for i in range(0, inner, LANES):
                through_moments = fma(load(x, run + i, inner - i) - mean, tilt, shift)
                store(dx, run + i, (load(g, run + i, inner - i) - through_moments) * factor, inner - i)


@launches("batch_norm")
def batch_norm(program: Program, x: Array, *buffers: Array, epsilon: float) -> None:
    program.add(_batch_norm, x, *buffers, *channel_layout(x.shape, (1, 2)), float(epsilon))


@launches("batch_norm_backward")
def batch_norm_backward(program: Program, g: Array, *buffers: Array, epsilon: float) -> None:
    program.add(_batch_norm_backward, g, *buffers, *channel_layout(g.shape, (1, 2)), float(epsilon))
