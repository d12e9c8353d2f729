"""A grid as ops take it: a tensor of shape (5, channels), with named rows.

A grid is the real numbers `scale * (code - zero_point)`, for the whole codes from `qmin` to `qmax`. Ops take it as an
input, and not as an attr, so that it can change between the replays of a graph, or be learned. Their attr `axes` is the
range of axes that the channels run over: (1, 2) gives each index of axis 1 a grid, and (0, 0) means one for all.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.op import Array, Shape
from minqat.core.shapes import checked_axis

AxisRange: TypeAlias = tuple[int, int]
PER_TENSOR = (0, 0)


class GridRows(NamedTuple):
    """`GridRows(*array)` names the rows of a grid tensor. They are views, so writing to one changes the array."""

    scale: Any
    zero_point: Any
    qmin: Any
    qmax: Any
    enabled: Any = 1  # 0 lets values through untouched

    def stacked(self, dtype: DTypeLike = np.float32) -> Array:
        """The values of a grid tensor. A row that is one number serves every channel."""
        return np.array(np.broadcast_arrays(*self), dtype)


ROWS = len(GridRows._fields)


def channel_layout(shape: Shape, axes: AxisRange) -> tuple[int, int, int]:
    """A shape as (outer, channels, inner)."""
    start, stop = axes
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def along(grid: Array, shape: Shape, axes: AxisRange) -> GridRows:
    """A grid's rows, each shaped to broadcast against an array of this shape."""
    start, stop = axes
    return GridRows(*grid.reshape(ROWS, *shape[start:stop], *[1] * (len(shape) - stop)))


def choose_grid(
    low: Array, high: Array, qmin: int, qmax: int, symmetric: bool, floor: ArrayLike = 0
) -> tuple[Array, Array]:
    """The scale, at least `floor`, and the zero point of the finest grid that holds [low, high]."""
    # Zero must be on the grid, because padding and ReLU give a great deal of it.
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    steps = qmax - qmin
    with np.errstate(over="ignore"):
        scale = np.maximum(-low, high) / (steps // 2) if symmetric else (high - low) / steps
    scale = np.where(np.isinf(scale), high / steps - low / steps, scale)  # high - low can overflow float32
    scale = np.maximum(scale, floor)
    # Any scale holds an empty range. A subnormal one would lose its precision.
    scale = np.where((low == high) & (scale == 0), 1, np.maximum(scale, np.finfo(np.float32).tiny))
    if symmetric:
        return scale, np.full_like(scale, (qmin + qmax) // 2)
    # `low` is to have the code qmin: qmin = low / scale + zero_point.
    return scale, np.clip(qmin - np.rint(low / scale), qmin, qmax)


def axis_range(axis: int | None, shape: Shape) -> AxisRange:
    return PER_TENSOR if axis is None else (start := checked_axis(axis, shape), start + 1)
