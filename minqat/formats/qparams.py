"""Integer grids: the real numbers scale * (code - zero_point), for codes from qmin to qmax."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.core.tensor import checked_axis
from minqat.ops.rounding import PER_TENSOR, AxisRange, choose_grid


@dataclass(frozen=True)
class Codes:
    """Which codes a grid has. A symmetric grid gives up the lowest, so that zero is its middle."""

    bits: int = 8
    signed: bool = True
    symmetric: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int | np.integer) or not 2 <= self.bits <= 16:
            raise MinqatError(f"A grid has 2 to 16 bits, not {self.bits!r}.")

    @property
    def qmax(self) -> int:
        return 2 ** (int(self.bits) - self.signed) - 1

    @property
    def qmin(self) -> int:
        return self.qmax - 2 ** int(self.bits) + 1 + self.symmetric

    @property
    def middle(self) -> int:
        return 0 if self.signed else 2 ** (int(self.bits) - 1)

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(f"{'i' if self.signed else 'u'}{1 if self.bits <= 8 else 2}")

    def fit(self, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
        """The float32 scale and the zero point for values from `low` to `high`."""
        with np.errstate(over="ignore"):
            ends = np.array([low, high], np.float32)
        if not np.isfinite(ends).all():
            raise MinqatError("The range is beyond float32, in which scales are kept.")
        scale, zero_point = choose_grid(ends[0], ends[1], self.qmin, self.qmax, self.symmetric)
        return scale, zero_point.astype(np.int32)


def axis_range(axis: int | None, shape: Shape) -> AxisRange:
    return PER_TENSOR if axis is None else (start := checked_axis(axis, shape), start + 1)


def grid_rows(scale: ArrayLike, zero_point: ArrayLike, qmin: int, qmax: int, dtype: DTypeLike = np.float32) -> Array:
    """The values of a grid tensor, switched on, from parameters that are checked first."""
    if not (-(2**24) <= qmin < qmax <= 2**24 and qmin == int(qmin) and qmax == int(qmax)):
        raise MinqatError(f"qmin and qmax must be whole, in order and within ±2**24, not {qmin} and {qmax}.")
    with np.errstate(over="ignore"):
        scales, zero_points = np.asarray(scale, dtype).ravel(), np.ravel(zero_point)
    if (bad := ~((scales > 0) & np.isfinite(scales))).any():
        raise MinqatError(f"A scale must be positive and finite in {scales.dtype}, not {np.ravel(scale)[bad][0]}.")
    if (bad := (zero_points != np.rint(zero_points)) | (zero_points < qmin) | (zero_points > qmax)).any():
        raise MinqatError(f"Zero point {zero_points[bad][0]} is off the grid: codes are whole, {qmin} to {qmax}.")
    if scales.size != zero_points.size and 1 not in (scales.size, zero_points.size):
        raise MinqatError(f"There are {scales.size} scales but {zero_points.size} zero points.")
    return np.array(np.broadcast_arrays(scales, zero_points, qmin, qmax, 1), dtype)


def for_channels(rows: Array, shape: Shape, axis: int | None) -> Array:
    """A grid's rows with one column for each channel of an array."""
    channels = 1 if axis is None else shape[checked_axis(axis, shape)]
    if rows.shape[1] not in (1, channels):
        need = (
            "Without an axis there is one scale" if axis is None else f"Axis {axis} of {shape} needs {channels} scales"
        )
        raise MinqatError(f"{need}, not {rows.shape[1]}.")
    return np.broadcast_to(rows, (5, channels))
