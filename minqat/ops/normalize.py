"""Ops that normalise over the last axis."""

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first, real, require, require_shape

NORMALISED_SCALE = 2.0**-10  # stands in for the input scale when a layer norm's bias gets its grid


def layer_norm(x: Array, gain: Array, bias: Array, *, epsilon: float) -> tuple[Array, Array]:
    """Also returns each row's mean and inverse deviation. A gain of (groups, width) follows axis -2."""
    mean = x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return (x - mean) * inverse * gain + bias, np.concatenate([mean, inverse], -1)


def layer_norm_backward(g: Array, x: Array, gain: Array, moments: Array) -> tuple[Array, Array, Array]:
    mean, inverse = moments[..., :1], moments[..., 1:]
    normalised, scaled = (x - mean) * inverse, g * gain
    along = (scaled * normalised).mean(-1, keepdims=True)
    dx = inverse * (scaled - scaled.mean(-1, keepdims=True) - normalised * along)
    return dx, (g * normalised).reshape(-1, *gain.shape).sum(0), g.reshape(-1, *gain.shape).sum(0)


def _layer_norm_gradient(node: Node, g: Tensor) -> Gradients:
    return call_all("layer_norm_backward", g, node[0], node[1], node.outputs[1])


def _infer_layer_norm(x: Spec, gain: Spec, bias: Spec, *, epsilon: float) -> list[Spec]:
    fits = len(gain.shape) in (1, 2) and x.shape[-len(gain.shape) :] == gain.shape
    require(fits, f"The input's shape must end in {gain.shape}, but is {x.shape}.")
    require_shape("bias", bias, gain.shape)
    dtype = real(x, gain, bias)
    return [Spec(x.shape, dtype), Spec((*x.shape[:-1], 2), dtype)]


define(
    "layer_norm",
    layer_norm,
    infer=_infer_layer_norm,
    gradient=_layer_norm_gradient,
    batch_axis=by_sample(0, rank=2),
    role=Role(weight=1, bias=2, channel_axes=0, grouped_inputs=(0,), grouped_result="like inputs"),
)
define(
    "layer_norm_backward",
    layer_norm_backward,
    infer=lambda g, x, gain, moments: [x, gain, gain],
    overwrites=True,
)


def softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def softmax_backward(g: Array, y: Array) -> Array:
    return y * (g - (g * y).sum(-1, keepdims=True))


def _infer_softmax(x: Spec) -> Spec:
    require(x.shape, "It needs an axis to normalise over.")
    return like_first(x)


define(
    "softmax",
    softmax,
    infer=_infer_softmax,
    gradient=lambda node, g: [call("softmax_backward", g, node.outputs[0])],
    batch_axis=by_sample(0, rank=2),
    role=Role(result=Site("probability", fraction_bits=15)),
)
define(
    "softmax_backward",
    softmax_backward,
    infer=like_first,
)
