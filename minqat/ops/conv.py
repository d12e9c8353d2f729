"""Convolution, with channels last: a linear op on each window.

A row of the weight is one output's, and holds each of its input channels' taps in turn, as PyTorch's does. The weight
is (outputs, row) or, for a convolution in groups, (groups, outputs of a group, row).
"""

from __future__ import annotations

import math
from typing import Any

from minqat.core.op import Array, Gradients, Shape, Spec, define
from minqat.core.rules import Role
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape
from minqat.ops.linear import linear, linear_backward_input, linear_backward_weight
from minqat.ops.windows import Pair, Window


def groups_of(weight: Shape) -> int:
    return math.prod(weight[:-2])


def _rows(x: Array, groups: int, window: Window) -> Array:
    """(batch, windows, groups, row)."""
    by_channel = window.gather(x).swapaxes(2, 3)
    return by_channel.reshape(*by_channel.shape[:2], groups, -1)


def conv(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    window = Window(**attrs)
    y = linear(_rows(x, groups_of(weight.shape), window), weight, bias)
    return y.reshape(len(x), *window.counts(x.shape), -1)


def conv_backward_input(g: Array, weight: Array, *, size: Pair, **attrs: Any) -> Array:
    window = Window(**attrs)
    rows = linear_backward_input(g.reshape(len(g), -1, groups_of(weight.shape), weight.shape[-2]), weight)
    return window.scatter(rows.reshape(*rows.shape[:2], -1, window.taps).swapaxes(2, 3), size)


def conv_backward_weight(g: Array, x: Array, *, shape: Shape, **attrs: Any) -> Array:
    rows = _rows(x, groups_of(shape), Window(**attrs))
    return linear_backward_weight(g.reshape(*rows.shape[:3], -1), rows, grouped=True).reshape(shape)


def _gradient(node: Node, g: Tensor) -> Gradients:
    x, weight = node[0], node[1]
    return (
        call("conv_backward_input", g, weight, size=x.shape[1:3], **node.attrs) if node.wants(0) else None,
        call("conv_backward_weight", g, x, shape=weight.shape, **node.attrs) if node.wants(1) else None,
        g.sum((0, 1, 2)).reshape(weight.shape[:-1]) if node.wants(2) else None,
    )


def _infer(x: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Spec:
    window = Window(**attrs)
    counts = window.counts(x.shape)
    fits = len(weight.shape) in (2, 3) and groups_of(weight.shape) * weight.shape[-1] == x.shape[3] * window.taps
    fits = fits and x.shape[3] % groups_of(weight.shape) == 0
    require(fits, f"A weight of {weight.shape} does not fit {x.shape[3]} channels in windows of {window.kernel}.")
    require_shape("bias", bias, weight.shape[:-1])
    return Spec((x.shape[0], *counts, math.prod(weight.shape[:-1])), real(x, weight, bias))


# Their nodes are named as the linear ops that they are, which is what saved states and overrides call them.
for _prefix, _channel_axes in (("", 1), ("grouped_", 2)):
    define(
        f"{_prefix}conv",
        conv,
        infer=_infer,
        gradient=_gradient,
        batch_axis=by_sample(0),
        role=Role(weight=1, bias=2, channel_axes=_channel_axes),
        label=f"{_prefix}linear",
    )


def _infer_backward_input(g: Spec, weight: Spec, *, size: Pair, **attrs: Any) -> Spec:
    return Spec((g.shape[0], *size, groups_of(weight.shape) * weight.shape[-1] // Window(**attrs).taps), g.dtype)


define("conv_backward_input", conv_backward_input, infer=_infer_backward_input)
define("conv_backward_weight", conv_backward_weight, infer=lambda g, x, shape, **_: Spec(shape, g.dtype))
