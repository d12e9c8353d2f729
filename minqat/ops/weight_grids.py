"""Ops that make a weight's grid within a step: fitted to its range, or learned. Its bias's grid follows from it."""

from __future__ import annotations

import math

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.ops.common import real, require_shape
from minqat.ops.grid import ROWS, GridRows, choose_grid

BIAS_LIMIT = 2**30  # half of an int32 accumulator, which leaves the other half to the products
_FLOAT32 = np.finfo(np.float32)


def weight_grids(
    weight: Array,
    bias: Array | None,
    input_grid: Array | None,
    enabled: Array,
    *,
    channels: int,
    qmin: int,
    qmax: int,
    symmetric: bool,
) -> tuple[Array, ...]:
    """The grid of a weight, from its own range, and that of its bias, which is the accumulator's."""
    rows = weight.reshape(channels, -1)
    floor = scale_floor(bias, input_grid, channels)
    scale, zero_point = choose_grid(rows.min(1), rows.max(1), qmin, qmax, symmetric, floor)
    grid = GridRows(scale, zero_point, qmin, qmax, enabled).stacked(weight.dtype)
    return (grid,) if bias is None or input_grid is None else (grid, bias_grid(bias, input_grid, grid))


def _scale_for_each(bias: Array, grid: Array) -> Array:
    return np.repeat(GridRows(*grid).scale, bias.size // grid.shape[1])


def scale_floor(bias: Array | None, input_grid: Array | None, channels: int) -> Array:
    """The least scale of each channel of a weight: a smaller one would make the bias's code overflow."""
    if bias is None or input_grid is None:
        return np.zeros(channels, np.float32)
    return (np.abs(bias.ravel()) / _scale_for_each(bias, input_grid) / BIAS_LIMIT).reshape(channels, -1).max(1)


def bias_grid(bias: Array, input_grid: Array, weight_grid: Array) -> Array:
    """A bias joins the sum of products, so it takes their scale: the input's times the weight's."""
    scale = _scale_for_each(bias, input_grid) * _scale_for_each(bias, weight_grid)
    # The code is at most BIAS_LIMIT but for rounding, which the wider limits allow for.
    limit, both_enabled = 1.5 * BIAS_LIMIT, GridRows(*weight_grid).enabled[0] * GridRows(*input_grid).enabled[0]
    return GridRows(np.maximum(scale, _FLOAT32.tiny), 0, -limit, limit, both_enabled).stacked(weight_grid.dtype)


def _infer_weight_grids(
    weight: Spec, bias: Spec | None, input_grid: Spec | None, enabled: Spec, *, channels: int, **_: object
) -> list[Spec]:
    require_shape("switch", enabled, ())
    sizes = [channels] if bias is None or input_grid is None else [channels, math.prod(bias.shape)]
    return [Spec((ROWS, size), real(weight)) for size in sizes]


define("weight_grids", weight_grids, infer=_infer_weight_grids, exact=True)


def learned_grids(
    shifts: Array,
    start: Array,
    bias: Array | None,
    input_grid: Array | None,
    *,
    pace: float,
    damping: float,
    symmetric: bool,
) -> tuple[Array, ...]:
    """The grid that two learned rows make of `start`, its slopes by them, and the grid of a bias if there is one.

    With t = pace * shifts[0], the scale is multiplied by 1 + t, or by 1 / (1 - t) where t is negative. That
    is positive whatever the optimizer does and, unlike exp, has the same bits on every machine. The second
    row moves the zero point, in units of half the grid. The slopes are multiplied by `damping`.
    """
    scale, zero_point, qmin, qmax, enabled = start
    stretch, slide = shifts * pace
    factor = np.where(stretch < 0, 1 / (1 + np.abs(stretch)), 1 + stretch)
    wanted = scale * factor
    floor = np.maximum(scale_floor(bias, input_grid, len(scale)), _FLOAT32.tiny)
    by_stretch = np.where(wanted < floor, 0, np.where(stretch < 0, wanted * factor, scale))

    reach = (qmax - qmin) * (0.0 if symmetric else 0.5)
    code = np.rint(zero_point + slide * reach)
    by_slide = np.where((code < qmin) | (code > qmax), 0, reach)  # straight through the rounding

    grid = GridRows(np.maximum(wanted, floor), np.clip(code, qmin, qmax), qmin, qmax, enabled).stacked(shifts.dtype)
    slopes = np.stack([by_stretch, by_slide]) * (pace * damping)
    return (grid, slopes) if bias is None or input_grid is None else (grid, slopes, bias_grid(bias, input_grid, grid))


def _learned_grids_gradient(node: Node, g: Tensor) -> Gradients:
    return [g[:2] * node.outputs[1]]


def _infer_learned_grids(
    shifts: Spec, start: Spec, bias: Spec | None, input_grid: Spec | None, **_: object
) -> list[Spec]:
    require_shape("shifts", shifts, (2, start.shape[1]))
    of_bias = [] if bias is None or input_grid is None else [(ROWS, math.prod(bias.shape))]
    return [Spec(shape, real(shifts)) for shape in (start.shape, shifts.shape, *of_bias)]


define(
    "learned_grids",
    learned_grids,
    infer=_infer_learned_grids,
    gradient=_learned_grids_gradient,
    exact=True,
)
