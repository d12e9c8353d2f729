"""What the kernels of integer products share: laying out their constants, and rounding their sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.integer.ops.dense import centred_weight
from minqat.kernels.cuda.integer.requantize import own_field, requantize, requantizer_at, requantizer_table
from minqat.kernels.cuda.intrinsics import QUAD, each
from minqat.kernels.cuda.kernel import Longs, ShortsOut
from minqat.kernels.cuda.threads import write
from minqat.kernels.primitives import inline


def byte_centre(grid: QParams) -> int:
    """Less this, the codes of a grid of up to 8 bits are int8."""
    return grid.qmin + 128


def fits_bytes(centred: Array, *grids: QParams) -> bool:
    """Whether both sides are int8, and no sum of their products can overflow int32."""
    narrow = all(grid.bits <= 8 for grid in grids) and centred.min() >= -128 and centred.max() <= 127
    return bool(narrow and centred.shape[-1] < 2**17)


def in_words(centred: Array) -> Array:
    """Each four int8 of the last axis as one int32, with zeros to fill the last."""
    return padded(centred, -1, QUAD).astype(np.int8, order="C").view(np.int32)


def by_term(centred: Array, narrow: bool) -> Array:
    """(..., outputs, inputs) transposed, in int32 words of one term each or, if `narrow`, of four."""
    return np.ascontiguousarray((in_words(centred) if narrow else centred).swapaxes(-1, -2), np.int32)


def padded(array: Array, axis: int, multiple: int) -> Array:
    margins = [(0, 0)] * array.ndim
    margins[axis] = 0, -array.shape[axis] % multiple
    return np.pad(array, margins)


class Product:
    """The constants of an `int_linear`, which an `int_conv` has too."""

    def __init__(
        self, *, grids: Sequence[QParams], out: QParams, weight: Array, multiplier: Array, shift: Array,
        bias: Array | None = None, weight_zero: Array | None = None,
    ) -> None:  # fmt: skip
        self.source, self.centred = grids[0], centred_weight(weight, weight_zero)  # ([groups,] outputs, inputs)
        self.groups, (self.outputs, self.inputs) = math.prod(weight.shape[:-2]), weight.shape[-2:]
        self.is_narrow = fits_bytes(self.centred, self.source)
        self._rounding, self._bias = (out, multiplier, shift), 0 if bias is None else bias

    def requantizers(self, centre: int) -> Array:
        """One for each output, for a kernel that sums weight * (code - centre)."""
        start = self._bias + (centre - by_group(self.source.zero_point)) * self.centred.sum(-1)
        return requantizer_table(*self._rounding, start)


@inline
def output_code(total: int, column: int, requantizers: Longs) -> int:
    """The requantizer also holds where the sum starts: the bias, and what the input's zero point adds."""
    requantizer = requantizer_at(requantizers, column)
    return requantize(total + own_field(requantizer, 0), requantizer)


@inline
def empty_square() -> Any:
    zero = np.int32(0)
    return (zero, zero, zero, zero), (zero, zero, zero, zero), (zero, zero, zero, zero), (zero, zero, zero, zero)


@inline
def write_square(y: ShortsOut, step: int, sums: Any, requantizers: Longs, rows: int, columns: int) -> None:
    """Round 4 x 4 sums, and write those of the first `rows` and `columns`. The rows lie `step` apart."""
    across = 0, 1, 2, 3
    # All are rounded before any is written, so that each requantizer is read once.
    first, second = each(output_code, sums[0], across, requantizers), each(output_code, sums[1], across, requantizers)
    third, fourth = each(output_code, sums[2], across, requantizers), each(output_code, sums[3], across, requantizers)
    write(y, 0, first, columns if rows > 0 else 0)
    write(y, step, second, columns if rows > 1 else 0)
    write(y, 2 * step, third, columns if rows > 2 else 0)
    write(y, 3 * step, fourth, columns if rows > 3 else 0)
