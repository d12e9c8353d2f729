"""Fake quantization, which rounds to a grid but stays in float, and its gradient: the straight-through estimator."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import OPS, Array, Gradients, Spec, define
from minqat.core.rules import Role
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call
from minqat.ops.batch_axis import by_sample, spans_samples, unless
from minqat.ops.common import like_first, real
from minqat.ops.grid import ROWS, AxisRange, GridRows, along, channel_layout


def codes_of(x: Array, scale: ArrayLike, zero_point: ArrayLike) -> Array:
    """ONNX's rule before clamping: divide, round with ties to even, then add the zero point."""
    return np.rint(x / scale) + zero_point


def fake_quant(x: Array, grid: Array | GridRows | None) -> tuple[Array, Array]:
    """Quantize and dequantize `x`. Also returns where its code was within range."""
    if grid is None:
        return x, np.ones(x.shape, bool)
    scale, zero_point, qmin, qmax, enabled = grid
    codes = codes_of(x, scale, zero_point)
    clamped = np.clip(codes, qmin, qmax)
    dequantized = (clamped - zero_point) * scale
    return np.where(enabled, dequantized, x), (codes == clamped) | (enabled == 0)


def fake_quantize(x: Array, grid: Array, *, axes: AxisRange) -> tuple[Array, Array]:
    """The op's reference. Its second output, where the code was in range, is saved for the gradient."""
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
    """The same estimator, for a grid that is learned. The result is y = (clamped - zero_point) * scale.

    Inside the range, clamped is round(x / scale) + zero_point. With the rounding passed through, the zero point
    cancels, and dy/dscale is the rounding error in steps. Outside, clamped is a constant.
    """
    scale, zero_point, qmin, qmax, enabled = along(grid, x.shape, axes)
    codes = codes_of(x, scale, zero_point)
    clamped = np.clip(codes, qmin, qmax)
    inside = codes == clamped
    by_scale = clamped - zero_point - np.where(inside, x / scale, 0)
    by_zero_point = np.where(inside, 0, -scale)

    def for_each_channel(slope: Array) -> Array:
        return (g * slope * enabled).reshape(channel_layout(x.shape, axes)).sum((0, 2))

    return GridRows(for_each_channel(by_scale), for_each_channel(by_zero_point), 0, 0, 0).stacked(grid.dtype)


def _infer_fake_quantize(x: Spec, grid: Spec, *, axes: AxisRange) -> list[Spec]:
    channels = channel_layout(x.shape, axes)[1]
    if grid.shape != (ROWS, channels):
        raise MinqatError(f"Shape {x.shape} needs {channels} scales, not {grid.shape[-1]}.")
    return [Spec(x.shape, real(x)), Spec(x.shape, np.dtype(np.uint8))]


define(
    "fake_quantize",
    fake_quantize,
    infer=_infer_fake_quantize,
    gradient=fake_quantize_gradient,
    batch_axis=unless(spans_samples, by_sample(0)),
    quantizes=True,
    any_order=1,
    exact=True,
    overwrites=True,
)
# The same, for a model that came already quantized: `prepare` keeps this grid, and adds none beside it.
OPS["pin"] = dataclasses.replace(OPS["fake_quantize"], name="pin", role=Role("moves", pins=True))
define(
    "keep_where", lambda g, inside: np.where(inside, g, 0), infer=like_first, exact=True, overwrites=True, any_order=2
)
define("grid_gradient", grid_gradient, infer=lambda g, x, grid, axes: grid, any_order=2)


def off_zero(x: Array, step: Array) -> Array:
    """What the integer model makes of a divisor: one step, where it was rounded to zero."""
    return np.where(x == 0, step, x).astype(x.dtype)


define(
    "off_zero",
    off_zero,
    infer=like_first,
    gradient=lambda node, g: [g, None],
    batch_axis=by_sample(0),
    role=Role("vanishes", grouped_inputs=(0,), grouped_result="like inputs"),
    exact=True,
)
