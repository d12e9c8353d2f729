"""Masks. One is structure, and never a large number that an observer could see."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tensor import call
from minqat.ops.batch_axis import broadcasting, by_sample
from minqat.ops.common import like_first, real, require
from minqat.ops.dense import embedding

HIDDEN_SCORE = -3e38  # its exponential is 0 beside any other score's. A row of nothing else is shared equally
MASK_TABLE = np.array([[0], [1]], np.float32)


def _infer_mask(flags: Spec) -> Spec:
    require(flags.dtype.kind == "i", f"A mask must be whole numbers, not {flags.dtype}.")
    return Spec(flags.shape, MASK_TABLE.dtype)


# Whole numbers, 0 or 1, as real ones. Any other gives NaN, as a bad category does.
define(
    "mask",
    lambda flags: embedding(flags, MASK_TABLE, sizes=(2,))[..., 0],
    infer=_infer_mask,
    batch_axis=by_sample(0),
    role=Role(result=Site("flags", fraction_bits=0), is_mask=True),
    exact=True,
)


def _infer_hide(scores: Spec, mask: Spec) -> Spec:
    aligned = zip(reversed(scores.shape), reversed(mask.shape))
    fits = len(mask.shape) <= len(scores.shape) and all(size in (1, whole) for whole, size in aligned)
    require(fits, f"A mask of {mask.shape} does not broadcast to scores of {scores.shape}.")
    return Spec(scores.shape, real(scores, mask))


# Only a softmax may read its result. A mask hides where it is more than 1/2 from zero, which no rounding can upset.
define(
    "hide",
    lambda scores, mask: np.where(np.abs(mask) > 0.5, HIDDEN_SCORE, scores).astype(scores.dtype),
    infer=_infer_hide,
    gradient=lambda node, g: [call("hide_backward", g, node[1]), None],
    batch_axis=broadcasting(),
    role=Role("hides", wide_inputs=(0, 1)),
    exact=True,
    overwrites=True,
)
define(
    "hide_backward",
    lambda g, mask: np.where(np.abs(mask) > 0.5, 0, g).astype(g.dtype),
    infer=like_first,
    exact=True,
    overwrites=True,
)
