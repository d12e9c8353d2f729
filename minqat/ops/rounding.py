"""Fake quantization and the straight-through estimator.

A *grid tensor* has shape (5, channels). Its rows are the scale, the zero point, the lowest and highest
code, and a switch that is 0 to let values through untouched. It is a tensor, not an attribute, so that it
can change while a plan is replayed, or be learned. `axes` is the range of axes that the channels run
over: (0, 0) means one grid for the whole tensor.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Gradients, Shape, Spec, define
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call
from minqat.ops.common import like_first, real, require_shape

AxisRange = tuple[int, int]
BIAS_LIMIT = 2**30  # half of an int32 accumulator, which leaves the other half to the products
PER_TENSOR = (0, 0)


def codes_of(x: Array, scale: ArrayLike, zero_point: ArrayLike) -> Array:
    """ONNX's rule before clamping: divide, round with ties to even, then add the zero point."""
    return np.rint(x / scale) + zero_point


def fake_quant(x: Array, grid: Array | None) -> tuple[Array, Array]:
    """Quantize and dequantize `x`. Also returns where its code was within range."""
    if grid is None:
        return x, np.ones(x.shape, bool)
    scale, zero_point, qmin, qmax, on = grid
    codes = codes_of(x, scale, zero_point)
    clamped = np.clip(codes, qmin, qmax)
    return np.where(on, (clamped - zero_point) * scale, x), (codes == clamped) | (on == 0)


def fake_quantize(x: Array, grid: Array, *, axes: AxisRange) -> tuple[Array, Array]:
    """The op's reference. Its second result, where the code was in range, is saved for the gradient."""
    return fake_quant(x, along(grid, x.shape, axes))


def fake_quantize_gradient(node: Node, g: Tensor) -> Gradients:
    # Rounding is flat almost everywhere, so its true derivative would stop all learning. The
    # straight-through estimator treats it as the identity, and only clamping stops the gradient.
    x, grid, inside = node[0], node[1], node.outputs[1]
    return (
        call("keep_where", g, inside) if node.wants(0) else None,
        call("grid_gradient", g, x, grid, **node.attrs) if node.wants(1) else None,
    )


def grid_gradient(g: Array, x: Array, grid: Array, *, axes: AxisRange) -> Array:
    """The same estimator, for the scale and the zero point."""
    scale, zero_point, qmin, qmax, on = along(grid, x.shape, axes)
    codes = codes_of(x, scale, zero_point)
    clamped = np.clip(codes, qmin, qmax)
    inside = codes == clamped
    by_scale = clamped - zero_point - np.where(inside, x / scale, 0)
    by_zero_point = np.where(inside, 0, -scale)
    gradient = np.zeros_like(grid)
    for row, slope in enumerate((by_scale, by_zero_point)):
        gradient[row] = (g * slope * on).reshape(channel_layout(x.shape, axes)).sum((0, 2))
    return gradient


def channel_layout(shape: Shape, axes: AxisRange) -> tuple[int, int, int]:
    """A shape as (outer, channels, inner)."""
    start, stop = axes
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def along(grid: Array, shape: Shape, axes: AxisRange) -> Array:
    """A grid's five rows, each shaped to broadcast against an array of this shape."""
    return grid.reshape(5, *shape[axes[0] : axes[1]], *[1] * (len(shape) - axes[1]))


def _infer_fake_quantize(x: Spec, grid: Spec, *, axes: AxisRange) -> list[Spec]:
    channels = channel_layout(x.shape, axes)[1]
    if grid.shape != (5, channels):
        raise MinqatError(f"Shape {x.shape} needs {channels} scales, not {grid.shape[-1]}.")
    return [Spec(x.shape, real(x)), Spec(x.shape, np.dtype(np.uint8))]


define(
    "fake_quantize",
    fake_quantize,
    infer=_infer_fake_quantize,
    gradient=fake_quantize_gradient,
    exact=True,
    overwrites=True,
)
define(
    "keep_where",
    lambda g, inside: np.where(inside, g, 0),
    infer=like_first,
    exact=True,
    overwrites=True,
)
define(
    "grid_gradient",
    grid_gradient,
    infer=lambda g, x, grid, axes: grid,
)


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
    exact=True,
)


def choose_grid(
    low: Array, high: Array, qmin: int, qmax: int, symmetric: bool, floor: ArrayLike = 0
) -> tuple[Array, Array]:
    """The scale, at least `floor`, and the zero point of the finest grid that holds [low, high] and zero."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    steps = qmax - qmin
    with np.errstate(over="ignore"):
        scale = np.maximum(-low, high) / (steps // 2) if symmetric else (high - low) / steps
    scale = np.maximum(np.where(np.isinf(scale), high / steps - low / steps, scale), floor)
    # Any scale holds an empty range. A subnormal one would lose its precision.
    scale = np.where((low == high) & (scale == 0), 1, np.maximum(scale, np.finfo(np.float32).tiny))
    if symmetric:
        return scale, np.full_like(scale, (qmin + qmax) // 2)
    return scale, np.clip(qmin - np.rint(low / scale), qmin, qmax)


def weight_grids(
    weight: Array,
    bias: Array | None,
    input_grid: Array | None,
    on: Array,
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
    grid = np.array(np.broadcast_arrays(scale, zero_point, qmin, qmax, on), weight.dtype)
    return (grid,) if bias is None or input_grid is None else (grid, bias_grid(bias, input_grid, grid))


def _scale_for_each(bias: Array, grid: Array) -> Array:
    return np.repeat(grid[0], bias.size // grid.shape[1])


def scale_floor(bias: Array | None, input_grid: Array | None, channels: int) -> Array:
    """The least scale of each channel of a weight: a smaller one would make the bias's code overflow."""
    if bias is None or input_grid is None:
        return np.zeros(channels, np.float32)
    return (np.abs(bias.ravel()) / _scale_for_each(bias, input_grid) / BIAS_LIMIT).reshape(channels, -1).max(1)


def bias_grid(bias: Array, input_grid: Array, weight_grid: Array) -> Array:
    """A bias joins the sum of products, so it takes their scale: the input's times the weight's."""
    scale = _scale_for_each(bias, input_grid) * _scale_for_each(bias, weight_grid)
    # The code is at most BIAS_LIMIT but for rounding, which the wider limits allow for.
    limit, both_on = 1.5 * BIAS_LIMIT, weight_grid[4, 0] * input_grid[4, 0]
    rows = np.broadcast_arrays(np.maximum(scale, np.finfo(np.float32).tiny), 0, -limit, limit, both_on)
    return np.array(rows, weight_grid.dtype)


def _infer_weight_grids(
    weight: Spec, bias: Spec | None, input_grid: Spec | None, on: Spec, *, channels: int, **_: object
) -> list[Spec]:
    require_shape("switch", on, ())
    sizes = [channels] if bias is None or input_grid is None else [channels, math.prod(bias.shape)]
    return [Spec((5, size), real(weight)) for size in sizes]


define("weight_grids", weight_grids, infer=_infer_weight_grids, exact=True)
