"""What the integer kernels share: requantization, and reading a table."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.kernels.cuda.intrinsics import offset
from minqat.kernels.cuda.kernel import Longs
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program
from minqat.kernels.integer_formulas import clamp, round_shift
from minqat.kernels.primitives import inline

_FIELDS = 8  # the multiplier, the shift, the zero point, the lowest and highest code, and three for the op's own use


def requantizer_table(out: QParams, multiplier: ArrayLike, shift: ArrayLike, *own: ArrayLike) -> Array:
    """A requantizer for each entry of these arrays, whose groups lie along axis -2."""
    unused = [0] * (3 - len(own))
    fields = multiplier, shift, by_group(out.zero_point), by_group(out.lows), out.qmax, *own, *unused
    return np.stack(np.broadcast_arrays(*fields), -1).astype(np.int64)


@inline
def requantizer_at(requantizers: Longs, index: int) -> Longs:
    return offset(requantizers, _FIELDS * index)


@inline
def own_field(requantizer: Longs, number: int) -> int:
    return requantizer[5 + number]


@inline
def shifted(total: int, requantizer: Longs) -> int:
    """The code of a total that is already multiplied."""
    return clamp(round_shift(total, requantizer[1]) + requantizer[2], requantizer[3], requantizer[4])


@inline
def requantize(total: int, requantizer: Longs) -> int:
    return shifted(total * requantizer[0], requantizer)


def padded_table(program: Program, table: Array) -> DeviceArray:
    """With one more entry in each row, so that `look_up` may always read the next."""
    return program.constant(np.pad(table, [(0, 0), (0, 1)]).astype(np.int32))
