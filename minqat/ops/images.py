"""Ops on images, which are (batch, channels, height, width).

There is no convolution op. `patches` lays each window out as a row, so that a convolution is a linear op on
those rows, and pooling is their maximum or mean. Every device, the integer model and the exporters then need
only this one move to have all three.
"""

from typing import Any

import numpy as np

from minqat.core.op import Array, Gradients, Shape, Spec, define
from minqat.core.rules import Role
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape

Pair = tuple[int, int]


def patch_sources(size: Pair, *, kernel: Pair, stride: Pair, padding: Pair, edge: bool) -> Array:
    """For each (window row, window column, place in the window): its index in a flat image, or -1 for zero.

    With `edge` the padding repeats the nearest pixel, which leaves a window's maximum as it is.
    """
    rows, columns = (
        np.arange(-margin, length + margin - span + 1, step)[:, None] + np.arange(span)
        for length, span, step, margin in zip(size, kernel, stride, padding)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    nearest_row, nearest_column = rows.clip(0, size[0] - 1), columns.clip(0, size[1] - 1)
    present = edge | ((rows == nearest_row) & (columns == nearest_column))
    sources = np.where(present, nearest_row * size[1] + nearest_column, -1)
    return sources.reshape(*sources.shape[:2], -1).astype(np.int32)


def patches(x: Array, **window: Any) -> Array:
    """Every window of the images: (batch, window rows, window columns, channels, values in a window)."""
    sources = patch_sources(x.shape[2:], **window)
    return np.where(sources < 0, 0, x.reshape(*x.shape[:2], -1)[:, :, sources]).transpose(0, 2, 3, 1, 4)


def patches_backward(g: Array, *, size: Pair, **window: Any) -> Array:
    """A pixel gets the sum over the windows that hold it. Index -1 is a spare place that is then dropped."""
    batch, channels = g.shape[0], g.shape[3]
    gradient = np.zeros((size[0] * size[1] + 1, batch, channels), g.dtype)
    np.add.at(gradient, patch_sources(size, **window), g.transpose(1, 2, 4, 0, 3))
    return gradient[:-1].transpose(1, 2, 0).reshape(batch, channels, *size)


def patches_shape(images: Shape, *, kernel: Pair, stride: Pair, padding: Pair, edge: bool) -> Shape:
    require(len(images) == 4, f"The input must be (batch, channels, height, width), not {images}.")
    pairs = len(kernel) == len(stride) == len(padding) == 2 and min(*kernel, *stride) > 0 and min(padding) >= 0
    require(pairs and isinstance(edge, bool), f"No window has size {kernel}, stride {stride} and padding {padding}.")
    counts = [(size + 2 * p - k) // s + 1 for size, k, s, p in zip(images[2:], kernel, stride, padding)]
    fits = min(*counts, *images[1:]) > 0
    require(fits, f"A window of {kernel} does not fit images of {images[2:]} with padding {padding}.")
    return images[0], *counts, images[1], kernel[0] * kernel[1]


define(
    "patches",
    patches,
    infer=lambda x, **window: Spec(patches_shape(x.shape, **window), real(x)),
    gradient=lambda node, g: [call("patches_backward", g, size=node[0].shape[2:], **node.attrs)],
    batch_axis=by_sample(0),
    role=Role("moves", windows=True),
    exact=True,
)
define(
    "patches_backward",
    patches_backward,
    infer=lambda g, size, **_: Spec((g.shape[0], g.shape[3], *size), g.dtype),
)


define(
    "row_max",  # over the last axis
    lambda x: x.max(-1),
    infer=lambda x: Spec(x.shape[:-1], real(x)),
    gradient=lambda node, g: [call("row_max_backward", g, node[0])],
    batch_axis=by_sample(0, rank=2),
    role=Role("moves", windows=True),
    exact=True,
)
define(
    "row_max_backward",  # Rounded values often tie. The first of them gets the whole gradient.
    lambda g, x: np.where(np.arange(x.shape[-1]) == x.argmax(-1, keepdims=True), g[..., None], 0),
    infer=lambda g, x: x,
    exact=True,
)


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
