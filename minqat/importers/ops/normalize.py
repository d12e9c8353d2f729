"""Softmax, and the normalising layers."""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from minqat.core.op import Array
from minqat.core.shapes import checked_axis
from minqat.core.tensor import State, Tensor, call
from minqat.importers.ops.activations import apply, square
from minqat.importers.ops.arithmetic import add, clip, divide, multiply, power, scaled, shifted, subtract, sum_
from minqat.importers.ops.indexing import pad
from minqat.importers.ops.moves import part
from minqat.importers.ops.reductions import reduce_mean, reduce_sum
from minqat.importers.ops.registry import translates
from minqat.importers.values import REAL, Operand, Value, Weight, as_value, as_weight, require_small
from minqat.nn import composite
from minqat.nn import functional as F


def _from_axis(x: Operand, axis: int) -> range:
    return range(checked_axis(axis, x.shape), x.ndim)


@translates("Softmax")
def softmax(x: Operand, *, axis: int = -1, flattens: bool = False) -> Value:
    return as_value(x).by_rows(_from_axis(x, axis)[: None if flattens else 1], F.softmax)


@translates("LogSoftmax", "LOG_SOFTMAX")
def log_softmax(x: Operand, *, axis: int = -1, flattens: bool = False) -> Value:
    return as_value(x).by_rows(_from_axis(x, axis)[: None if flattens else 1], composite.log_softmax)


def _layer_norm(rows: Tensor, epsilon: float, gain: Weight | None = None, bias: Weight | None = None) -> Tensor:
    require_small(width := rows.shape[-1])
    gains = State(np.ones(width)) if gain is None else as_weight(gain, width)
    biases = State(np.zeros(width)) if bias is None else as_weight(bias, width)
    return call("layer_norm", rows, gains, biases, epsilon=epsilon)


def _affine(x: Operand, gain: Operand, bias: Operand | None) -> Operand:
    return multiply(x, gain) if bias is None else add(multiply(x, gain), bias)


def _by_channel(values: Operand, x: Operand) -> Operand:
    return values.reshape([-1, *[1] * (x.ndim - 2)])


@translates("LayerNormalization", results=3, ignores="stash_type")
def layer_norm(
    x: Operand, weight: Weight, bias: Weight | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Operand]:
    """Also the mean and the inverse deviation, which are dropped unless something reads them."""
    axes = tuple(_from_axis(x, axis))
    if all(each is None or each.shape == x.shape[axes[0] :] for each in (weight, bias)):
        y: Operand = as_value(x).by_rows(axes, lambda rows: _layer_norm(rows, epsilon, weight, bias))
    else:
        y = _affine(as_value(x).by_rows(axes, lambda rows: _layer_norm(rows, epsilon)), weight, bias)
    mean = reduce_mean(x, axes)
    return [y, mean, power(shifted(reduce_mean(square(subtract(x, mean)), axes), epsilon), np.array(-0.5, REAL))]


@translates("RMSNormalization", "SimplifiedLayerNormalization", ignores="stash_type")
def rms_norm(x: Operand, weight: Weight, *, axis: int = -1, epsilon: float = 1e-5) -> Operand:
    axes = _from_axis(x, axis)
    require_small(*x.shape[axes[0] :])
    if weight.shape == x.shape[axes[0] :]:
        return as_value(x).by_rows(axes, lambda rows: composite.rms_norm(rows, as_weight(weight, -1), epsilon))
    return multiply(as_value(x).by_rows(axes, functools.partial(composite.rms_norm, epsilon=epsilon)), weight)


@translates("GroupNormalization", ignores="stash_type")
def group_norm(x: Operand, weight: Weight, bias: Weight, *, num_groups: int, epsilon: float = 1e-5) -> Operand:
    groups = as_value(x).reshape([x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    normalised = groups.by_rows(range(2, groups.ndim), lambda rows: _layer_norm(rows, epsilon))
    if weight.size != num_groups:  # before opset 21 a group had one gain
        normalised = normalised.reshape(x.shape)
    return _affine(normalised, _by_channel(weight, normalised), _by_channel(bias, normalised)).reshape(x.shape)


@translates("InstanceNormalization")
def instance_norm(x: Operand, weight: Weight, bias: Weight, *, epsilon: float = 1e-5) -> Operand:
    return group_norm(x, weight, bias, num_groups=x.shape[1], epsilon=epsilon)


@translates("BatchNormalization", ignores="momentum", note="with its running statistics, which stay fixed")
def batch_norm(
    x: Operand, weight: Weight, bias: Weight, mean: Array, variance: Array, *, epsilon: float = 1e-5,
    training_mode: Literal[0] = 0, spatial: Literal[1] = 1,
) -> Operand:  # fmt: skip
    gain = divide(weight, np.sqrt(variance + epsilon))
    return _affine(x, _by_channel(gain, x), _by_channel(subtract(bias, multiply(gain, mean)), x))


@translates("LpNormalization")
def lp_norm(x: Operand, *, axis: int = -1, p: Literal[1, 2] = 2) -> Operand:
    if p == 2:
        require_small(x.shape[axis])
        return as_value(x).by_rows([checked_axis(axis, x.shape)], composite.normalize)
    return divide(x, clip(reduce_sum(apply("abs", x), (axis,)), min=1e-30))


@translates("LRN")
def local_response_norm(
    x: Operand, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Operand:
    require_small(size, limit=256)
    squares = pad(square(x), ((size - 1) // 2, math.ceil((size - 1) / 2)), axes=(1,))
    near = sum_(*(part(squares, 1, start, start + x.shape[1]) for start in range(size)))
    return divide(x, power(shifted(scaled(near, alpha / size), bias), np.array(beta, REAL)))
