"""Ops that only training needs: dropout, cross-entropy, and the optimizers' updates."""

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Role
from minqat.core.tensor import call
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first, real, require, require_shape
from minqat.ops.normalize import softmax

SCRAMBLE_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's "lowbias32" constants


def scramble(counter: Array) -> Array:
    """A well-mixed uint32 for each uint32."""
    first, second = SCRAMBLE_MULTIPLIERS
    counter = (counter ^ (counter >> 16)) * np.uint32(first)
    counter = (counter ^ (counter >> 15)) * np.uint32(second)
    return counter ^ (counter >> 16)


def dropout(x: Array, rate: Array, stream: Array, micro_batch: Array, *, draw: int) -> Array:
    """Drop values by a hash of the seed, the step and their place in the whole batch.

    Nothing is drawn in sequence, so the mask does not depend on how the batch is split or on the device.
    `stream` is (seed, step), and `draw` counts earlier uses of that stream in the same graph.
    """
    seed, step = stream.astype(np.uint32)[:, None]
    start = scramble(seed + scramble(step + draw)) + micro_batch.astype(np.uint32) * (x.size % 2**32)
    chance = (scramble(start + np.arange(x.size, dtype=np.uint32)) >> 8).astype(np.float32) * 2.0**-24
    return np.where(chance.reshape(x.shape) >= rate, x * (1 / (1 - rate)), 0)


define(
    "dropout",
    dropout,
    infer=like_first,
    gradient=lambda node, g: [call("dropout", g, *node.inputs[1:], **node.attrs)],
    batch_axis=by_sample(0, 3),
    role=Role("vanishes", grouped_inputs=(0,), grouped_result="like inputs"),
    exact=True,
    overwrites=True,
)


def _one_hot(labels: Array, classes: int) -> Array:
    """A label out of range gives NaN, because a kernel cannot raise."""
    valid = (labels >= 0) & (labels < classes)
    return np.where(valid[..., None], labels[..., None] == np.arange(classes), np.nan)


def cross_entropy(logits: Array, labels: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = _one_hot(labels, logits.shape[-1])
    return np.log(np.exp(shifted).sum(-1)) - (chosen * np.where(chosen, shifted, 0)).sum(-1)


def _infer_cross_entropy(logits: Spec, labels: Spec) -> Spec:
    require(labels.dtype.kind == "i", f"Labels must be whole numbers, not {labels.dtype}.")
    require(logits.shape, "The logits need an axis of classes.")
    require_shape("labels", labels, logits.shape[:-1])
    return Spec(labels.shape, real(logits))


define(
    "cross_entropy",
    cross_entropy,
    infer=_infer_cross_entropy,
    gradient=lambda node, g: [call("cross_entropy_backward", g, *node.inputs)],
    batch_axis=by_sample(0, 1, rank=2),
)
define(
    "cross_entropy_backward",
    lambda g, logits, labels: g[..., None] * (softmax(logits) - _one_hot(labels, logits.shape[-1])),
    infer=lambda g, logits, labels: logits,
)


def clip_factor(max_norm: Array, loss: Array | None, *gradients: Array) -> Array:
    """What brings the gradients' joint norm within `max_norm`.

    It is NaN if the norm or the loss is not finite. Updates then do nothing, so a bad step harms no weight.
    """
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients))
    finite = np.isfinite(norm) and (loss is None or np.isfinite(loss))
    return np.asarray(np.nan if not finite else max_norm / norm if norm > max_norm else 1.0)


define(
    "clip_factor",
    clip_factor,
    infer=lambda max_norm, loss, *gradients: Spec((), real(*gradients)),
)


def sgd(weight: Array, velocity: Array, g: Array, factor: Array, settings: Array) -> tuple[Array, Array]:
    if np.isnan(factor):
        return weight, velocity
    rate, weight_decay, momentum = settings
    velocity = momentum * velocity + (g * factor + weight_decay * weight)
    return weight - rate * velocity, velocity


def adam(weight: Array, mean: Array, square: Array, g: Array, factor: Array, settings: Array) -> tuple[Array, ...]:
    """Adam with decoupled weight decay. The corrections undo the moments' bias towards their zero start."""
    if np.isnan(factor):
        return weight, mean, square
    rate, weight_decay, mean_share, square_share, epsilon, mean_correction, square_correction = settings
    g = g * factor
    mean = mean + mean_share * (g - mean)
    square = square + square_share * (g * g - square)
    direction = mean * mean_correction / (np.sqrt(square * square_correction) + epsilon)
    return weight - rate * (direction + weight_decay * weight), mean, square


define(
    "sgd",
    sgd,
    infer=lambda weight, *_: [weight] * 2,
    updates=(0, 1),
)
define(
    "adam",
    adam,
    infer=lambda weight, *_: [weight] * 3,
    updates=(0, 1, 2),
)
