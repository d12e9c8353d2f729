"""Ops that summarise values for an observer: their extremes, or their histogram."""

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Part
from minqat.ops.batch_axis import summarizing
from minqat.ops.common import real
from minqat.ops.grid import AxisRange, channel_layout

# A magnitude's key is its float32 exponent and top 7 mantissa bits: 128 buckets to each power of two.
KEY_SHIFT = 16
LOWEST_KEY = (127 - 32) << 7  # that of 2**-32
KEYS = 64 << 7  # for each sign, which reaches 2**32
SIGN = 1 << 15  # the sign's bit, beside a key


def extremes(x: Array, due: Array, *, axes: AxisRange) -> Array:
    """The negated minimum and the maximum of each channel, so that `maximum` pools both. NaN is kept."""
    values = x.reshape(channel_layout(x.shape, axes))
    if not due:
        return np.full((2, values.shape[1]), -np.inf)
    return np.stack([-values.min((0, 2)), values.max((0, 2))])


define(
    "extremes",
    extremes,
    infer=lambda x, due, axes: Spec((2, channel_layout(x.shape, axes)[1]), real(x)),
    batch_axis=summarizing(Part.MAXIMUM),
    any_order=1,
    exact=True,
)


def histogram(x: Array, due: Array, *, axes: AxisRange) -> tuple[Array, Array]:
    """Each channel's counts by sign and key, and its sum and sum of squares, so that `add` pools both.

    Magnitudes outside the keys' reach count in the first or the last bucket.
    """
    values = x.reshape(channel_layout(x.shape, axes))
    channels = values.shape[1]
    if not due:
        return np.zeros((channels, 2, KEYS)), np.zeros((2, channels))
    bits = values.astype(np.float32).view(np.int32)
    keys = np.clip(((bits & 0x7FFFFFFF) >> KEY_SHIFT) - LOWEST_KEY, 0, KEYS - 1)
    places = (2 * np.arange(channels)[:, None] + (bits < 0)) * KEYS + keys
    counts = np.bincount(places.ravel(), minlength=channels * 2 * KEYS).reshape(channels, 2, KEYS)
    values = values.astype(np.float64)
    return counts, np.stack([values.sum((0, 2)), np.square(values).sum((0, 2))])


def _infer_histogram(x: Spec, due: Spec, *, axes: AxisRange) -> list[Spec]:
    channels = channel_layout(x.shape, axes)[1]
    return [Spec((channels, 2, KEYS), real(x)), Spec((2, channels), real(x))]


define("histogram", histogram, infer=_infer_histogram, batch_axis=summarizing(Part.SUM), any_order=1)


def row_moments(rows: Array) -> Array:
    """Each row's count, mean, summed squared deviations, minimum and maximum, as (5, rows)."""
    mean = rows.mean(1, np.float64)
    centred = rows - mean[:, None]
    figures = rows.shape[1], mean, np.vecdot(centred, centred), rows.min(1), rows.max(1)
    return np.array(np.broadcast_arrays(*figures), np.float64)


def tally(x: Array) -> tuple[Array, Array]:
    """For an observer on the host: a vector's moments, and its counts by signed key, with zero's in the middle."""
    tops = np.bincount(x.astype(np.float32, copy=False).view(np.uint32) >> KEY_SHIFT, minlength=2 * SIGN)
    return row_moments(x[None]), np.concatenate([[0], tops[:SIGN:-1], [tops[0] + tops[SIGN]], tops[1:SIGN]])


def squared_errors(starts: Array, stops: Array, counts: Array, scale: Array, least: Array, most: Array) -> Array:
    """Of rounding and clipping, integrated exactly over values that are spread evenly in each bucket.

    Each of the last three has an entry for each grid, which is scale times the whole numbers from least to most.
    """
    starts, stops, least, most = starts / scale[:, None], stops / scale[:, None], least[:, None], most[:, None]
    first, last = np.clip(np.rint(starts), least, most), np.clip(np.rint(stops), least, most)
    before, after = starts - first, stops - last
    within_a_step = (before * before + before * after + after * after) / 3
    # Each whole step that a bucket covers adds 1/12 to the integral.
    integral = (last - first) / 12 + (after - before) * within_a_step
    return np.divide(integral, stops - starts, out=within_a_step, where=last > first) @ counts * scale**2


_DOUBLE = np.dtype(np.float64)
define(
    "tally",
    tally,
    infer=lambda x: [Spec((5, 1), _DOUBLE), Spec((2 * SIGN,), np.dtype(np.int32))],
    host_only=True,
)
define(
    "squared_errors",
    squared_errors,
    infer=lambda starts, stops, counts, scale, *_: Spec(scale.shape, _DOUBLE),
    host_only=True,
)
