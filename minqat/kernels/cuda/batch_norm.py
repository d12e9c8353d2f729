"""Kernels of batch norm."""

from __future__ import annotations

from minqat.kernels.cuda.kernel import Floats, FloatsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import SUMS, Reduction
from minqat.kernels.cuda.rounding import channel_of, first_rows
from minqat.kernels.cuda.threads import position
from minqat.kernels.formulas import ONE, ZERO, Real
from minqat.kernels.primitives import fma, sqrt
from minqat.ops.grid import channel_layout


def _deviations(at: int, x: Floats, means: Floats, channels: int, inner: int) -> tuple[Real, Real]:
    centred = x[at] - means[channel_of(at, channels, inner)]
    return centred * centred, ZERO


def _channel_gain_and_bias(
    at: int, g: Floats, x: Floats, moments: Floats, epsilon: float, channels: int, inner: int
) -> tuple[Real, Real]:
    channel = channel_of(at, channels, inner)
    return g[at] * (x[at] - moments[channel]) / sqrt(moments[channels + channel] + epsilon), g[at]


_DEVIATIONS, _GAIN_AND_BIAS = Reduction(_deviations, SUMS), Reduction(_channel_gain_and_bias, SUMS)


@Kernel
def _batch_norm(
    block: int, x: Floats, gain: Floats, bias: Floats, running: Floats, training: Floats, measured: Floats,
    y: FloatsOut, moments: FloatsOut, epsilon: float, size: int, channels: int, inner: int,
) -> None:  # fmt: skip
    at, used = position(block), measured if training[0] != ZERO else running
    if at < size:
        channel = channel_of(at, channels, inner)
        factor = gain[channel] / sqrt(used[channels + channel] + epsilon)
        y[at] = fma(x[at] - used[channel], factor, bias[channel])
    if at < channels:
        moments[at], moments[channels + at] = used[at], used[channels + at]


@Kernel
def _batch_norm_backward(
    block: int, g: Floats, x: Floats, gain: Floats, moments: Floats, training: Floats, dx: FloatsOut,
    d_gain: Floats, d_bias: Floats, epsilon: float, share: float, size: int, channels: int, inner: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        channel = channel_of(at, channels, inner)
        inverse = ONE / sqrt(moments[channels + channel] + epsilon)
        through_moments = fma((x[at] - moments[channel]) * inverse, d_gain[channel], d_bias[channel]) * share
        dx[at] = (g[at] - through_moments * training[0]) * inverse * gain[channel]


@launches("batch_norm")
def batch_norm(program: Program, x: DeviceArray, *buffers: DeviceArray, epsilon: float) -> None:
    *inputs, y, moments = buffers
    layout = batch, channels, inner = channel_layout(x.shape, (1, 2))
    measured, training = program.scratch(2 * channels), inputs[-1]
    means, variances = first_rows(measured, channels)
    SUMS.by_channel(program, layout, (x, x), (means, None), training, batch * inner)
    _DEVIATIONS.by_channel(program, layout, (x, means, channels, inner), (variances, None), training, batch * inner)
    sizes = x.size, channels, inner
    program.spread(_batch_norm, max(x.size, channels), x, *inputs, measured, y, moments, float(epsilon), *sizes)


@launches("batch_norm_backward")
def batch_norm_backward(program: Program, *buffers: DeviceArray, epsilon: float) -> None:
    g, x, _, moments, _, _, d_gain, d_bias = buffers
    layout = _, channels, inner = channel_layout(x.shape, (1, 2))
    _GAIN_AND_BIAS.by_channel(program, layout, (g, x, moments, float(epsilon), channels, inner), (d_gain, d_bias))
    program.spread(_batch_norm_backward, x.size, *buffers, float(epsilon), channels / x.size, x.size, channels, inner)
