"""Windows of images, and their maximum. Both pass codes on as they are, so their result keeps its input's grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minqat.core.op import Array, Spec, define
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import code_spec, require_room, require_single
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require
from minqat.ops.images import patches, patches_shape


def _require_same_grid(grids: Sequence[QParams], out: QParams) -> None:
    require_single(out)
    require(list(grids) == [out], "Its result must be on its input's grid.")


def int_patches(x: Array, *, grids: Sequence[QParams], out: QParams, **window: Any) -> Array:
    """The padding is the zero point."""
    return out.place(patches(out.centred(x), **window))


def _infer_patches(x: Spec, *, grids: Sequence[QParams], out: QParams, **window: Any) -> Spec:
    _require_same_grid(grids, out)
    shape = patches_shape(x.shape, **window)
    require_room(4 * math.prod(size + 2 * margin for size, margin in zip(x.shape[2:], window["padding"])))
    return code_spec(shape)


def _infer_row_max(x: Spec, *, grids: Sequence[QParams], out: QParams) -> Spec:
    _require_same_grid(grids, out)
    require(len(x.shape) > 1, f"Shape {x.shape} has no rows within a sample.")
    return code_spec(x.shape[:-1])


define("int_patches", int_patches, infer=_infer_patches, batch_axis=by_sample(0), exact=True)
define("int_row_max", lambda x, grids, out: x.max(-1), infer=_infer_row_max, batch_axis=by_sample(0), exact=True)
