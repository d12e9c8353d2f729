"""The maximum and the mean of each window of an image, with channels last."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Role
from minqat.core.tensor import call
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require
from minqat.ops.windows import NO_MARGINS, Margins, Pair, Window


def _by_window(g: Array) -> Array:
    return g.reshape(len(g), -1, 1, g.shape[3])


def max_pool(x: Array, **attrs: Any) -> Array:
    window = Window(**attrs)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return window.gather(x, lowest).max(2).reshape(len(x), *window.counts(x.shape), -1)


def max_pool_backward(g: Array, x: Array, y: Array, **attrs: Any) -> Array:
    """Rounded values often tie. The first of them gets the whole gradient."""
    window = Window(**attrs)
    values, is_padding = window.gather(x), window.sources(x.shape)[..., None] < 0
    is_largest = ((values == _by_window(y)) | np.isnan(values)) & ~is_padding
    return window.scatter(np.where(is_largest & (is_largest.cumsum(2) == 1), _by_window(g), 0), x.shape[1:3])


def avg_pool(x: Array, *, counted: Margins, **attrs: Any) -> Array:
    """Padding within the `counted` margins counts as zeros, and the rest is left out of the mean."""
    window = Window(**attrs)
    means = window.gather(x).sum(2) / window.sizes(x.shape, counted)[:, None].astype(x.dtype)
    return means.reshape(len(x), *window.counts(x.shape), -1)


def avg_pool_backward(g: Array, *, size: Pair, counted: Margins, **attrs: Any) -> Array:
    window = Window(**attrs)
    shares = _by_window(g) / window.sizes((1, *size, 1), counted)[:, None, None].astype(g.dtype)
    return window.scatter(shares.repeat(window.taps, 2), size)


def _infer(x: Spec, *, counted: Margins = NO_MARGINS, **attrs: Any) -> Spec:
    window = Window(**attrs)
    shape = (x.shape[0], *window.counts(x.shape), x.shape[3])
    require(window.sizes(x.shape, counted).all(), f"With padding {window.padding}, a window holds nothing else.")
    return Spec(shape, real(x))


define(
    "max_pool",
    max_pool,
    infer=_infer,
    gradient=lambda node, g: [call("max_pool_backward", g, node[0], node.outputs[0], **node.attrs)],
    batch_axis=by_sample(0),
    role=Role("moves"),
    label="row_max",
    exact=True,
)
define("max_pool_backward", max_pool_backward, infer=lambda g, x, y, **_: x)
define(
    "avg_pool",
    avg_pool,
    infer=_infer,
    gradient=lambda node, g: [call("avg_pool_backward", g, size=node[0].shape[1:3], **node.attrs)],
    batch_axis=by_sample(0),
    role=Role(),
    label="sum",
)
define(
    "avg_pool_backward",
    avg_pool_backward,
    infer=lambda g, size, **_: Spec((g.shape[0], *size, g.shape[3]), g.dtype),
)
