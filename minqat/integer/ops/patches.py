"""Windows laid out as rows, and a row's maximum: how files of format version 1 hold convolution and pooling.

`convert` no longer writes these ops. Their images are (batch, channels, height, width).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Shape, Spec, define
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import code_spec, require_room, require_same_grid
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require
from minqat.ops.windows import Pair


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


def patches_shape(images: Shape, *, kernel: Pair, stride: Pair, padding: Pair, edge: bool) -> Shape:
    require(len(images) == 4, f"The input must be (batch, channels, height, width), not {images}.")
    pairs = len(kernel) == len(stride) == len(padding) == 2 and min(*kernel, *stride) > 0 and min(padding) >= 0
    require(pairs and isinstance(edge, bool), f"No window has size {kernel}, stride {stride} and padding {padding}.")
    counts = [(size + 2 * p - k) // s + 1 for size, k, s, p in zip(images[2:], kernel, stride, padding)]
    fits = min(*counts, *images[1:]) > 0
    require(fits, f"A window of {kernel} does not fit images of {images[2:]} with padding {padding}.")
    return images[0], *counts, images[1], kernel[0] * kernel[1]


def int_patches(x: Array, *, grids: Sequence[QParams], out: QParams, **window: Any) -> Array:
    """The padding is the zero point."""
    return out.place(patches(out.centred(x), **window))


def _infer_patches(x: Spec, *, grids: Sequence[QParams], out: QParams, **window: Any) -> Spec:
    require_same_grid(grids, out)
    shape = patches_shape(x.shape, **window)
    require_room(4 * math.prod(size + 2 * margin for size, margin in zip(x.shape[2:], window["padding"])))
    return code_spec(shape)


def _infer_row_max(x: Spec, *, grids: Sequence[QParams], out: QParams) -> Spec:
    require_same_grid(grids, out)
    require(len(x.shape) > 1, f"Shape {x.shape} has no rows within a sample.")
    return code_spec(x.shape[:-1])


define("int_patches", int_patches, infer=_infer_patches, batch_axis=by_sample(0), exact=True)
define("int_row_max", lambda x, grids, out: x.max(-1), infer=_infer_row_max, batch_axis=by_sample(0), exact=True)
