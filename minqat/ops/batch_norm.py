"""Batch norm, which only float training runs: `prepare` folds it away."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call_all
from minqat.ops.common import real, require, require_shape


def _by_channel(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def batch_norm(
    x: Array, gain: Array, bias: Array, running: Array, training: Array, *, epsilon: float
) -> tuple[Array, Array]:
    """Normalise each index of axis 1. Also returns the mean and the variance that were used.

    They are the batch's own while `training` is 1, and otherwise the two rows of `running`.
    """
    values = _by_channel(x)
    mean, variance = moments = np.stack([values.mean((0, 2)), values.var((0, 2))]) if training else running
    y = (values - mean[:, None]) * (gain / np.sqrt(variance + epsilon))[:, None] + bias[:, None]
    return y.reshape(x.shape), moments


def batch_norm_backward(
    g: Array, x: Array, gain: Array, moments: Array, training: Array, *, epsilon: float
) -> tuple[Array, Array, Array]:
    g, (mean, variance) = _by_channel(g), moments[..., None]
    inverse = 1 / np.sqrt(variance + epsilon)
    normalised = (_by_channel(x) - mean) * inverse
    d_gain, d_bias = (g * normalised).sum((0, 2)), g.sum((0, 2))
    if training:  # the moments depend on x too
        g = g - (d_bias[:, None] + normalised * d_gain[:, None]) * (len(gain) / x.size)
    return (g * inverse * gain[:, None]).reshape(x.shape), d_gain, d_bias


def _batch_norm_gradient(node: Node, g: Tensor) -> Gradients:
    return call_all("batch_norm_backward", g, node[0], node[1], node.outputs[1], node[4], **node.attrs)


def _infer_batch_norm(x: Spec, gain: Spec, bias: Spec, running: Spec, training: Spec, *, epsilon: float) -> list[Spec]:
    require(x.shape[1:2] == gain.shape, f"The input must be (batch, {gain.shape[0]}, ...), not {x.shape}.")
    require_shape("bias", bias, gain.shape)
    dtype = real(x, gain, bias)
    return [Spec(x.shape, dtype), Spec(running.shape, dtype)]


# It has no role, because `prepare` folds it away. It mixes samples in eval mode too: the mode is a switch, which may
# change between replays.
define("batch_norm", batch_norm, infer=_infer_batch_norm, gradient=_batch_norm_gradient)
define(
    "batch_norm_backward",
    batch_norm_backward,
    infer=lambda g, x, gain, *_, epsilon: [x, gain, gain],
)
