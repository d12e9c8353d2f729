"""Windows of images, and their maximum. Both pass codes on as they are, so their result keeps its input's grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Sample, Spec, define
from minqat.integer.fixed_point import Grid, code_spec, require_room, require_single
from minqat.integer.ops.samples import random_codes, random_grid
from minqat.ops.common import require
from minqat.ops.images import patches, patches_samples, patches_shape


def _require_same_grid(grids: Sequence[Grid], out: Grid) -> None:
    require_single(out)
    require(list(grids) == [out], "Its result must be on its input's grid.")


def int_patches(x: Array, *, grids: Sequence[Grid], out: Grid, **window: Any) -> Array:
    """The padding is the zero point."""
    return out.place(patches(out.centred(x), **window))


def _infer_patches(x: Spec, *, grids: Sequence[Grid], out: Grid, **window: Any) -> Spec:
    _require_same_grid(grids, out)
    shape = patches_shape(x.shape, **window)
    require_room(4 * math.prod(size + 2 * margin for size, margin in zip(x.shape[2:], window["padding"])))
    return code_spec(shape)


def _patches_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for sample in patches_samples(rng):
        grid = random_grid(rng, 16)
        yield Sample(random_codes(rng, grid, *sample.inputs[0].shape), grids=[grid], out=grid, **sample.attrs)


def _infer_row_max(x: Spec, *, grids: Sequence[Grid], out: Grid) -> Spec:
    _require_same_grid(grids, out)
    require(len(x.shape) > 1, f"Shape {x.shape} has no rows within a sample.")
    return code_spec(x.shape[:-1])


def _row_max_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for width, bits in ((1, 4), (4, 16), (19, 8)):
        grid = random_grid(rng, bits)
        yield Sample(random_codes(rng, grid, 3, 7, width), grids=[grid], out=grid)


define("int_patches", int_patches, infer=_infer_patches, samples=_patches_samples, exact=True)
define("int_row_max", lambda x, grids, out: x.max(-1), infer=_infer_row_max, samples=_row_max_samples, exact=True)
