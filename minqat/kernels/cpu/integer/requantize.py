"""Requantization, the last step of an integer op: multiply, round, add the zero point and clamp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import ArrayLike

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.kernels.cpu.lanes import Items, convert, load
from minqat.kernels.integer_formulas import Whole, clamp
from minqat.kernels.primitives import LANES, coerce, inline, like

Requantizer: TypeAlias = Any  # (boost, multiplier, half, shift, zero point, lowest code, highest code)
FIELDS = 7
NARROW = 2**31  # a bound below this fits int32


def requantizer_table(out: QParams, multiplier: ArrayLike, shift: ArrayLike, bound: ArrayLike = NARROW) -> Array:
    """The requantizers, as (FIELDS, *shape), of accumulators within `bound`. Groups lie along axis -2 of the shape.

    In int32, the product keeps only its top 32 bits. With a shift of 33 or more that changes no result, so a
    shorter shift is lengthened, and the multiplier or the accumulator is boosted to match.
    """
    ends = by_group(out.zero_point), by_group(out.lows), out.qmax
    multiplier, shift, bound, *_ = np.broadcast_arrays(multiplier, shift, bound, *ends)
    lacking = np.maximum(33 - shift, 0)
    raised = np.minimum(lacking, 31 - np.frexp(np.abs(multiplier))[1])
    boost, rest = lacking - raised, shift + lacking - 32
    if (np.ldexp(np.maximum(bound, 1), boost) < NARROW).all():
        return np.array(np.broadcast_arrays(boost, multiplier << raised, 1 << (rest - 1), rest, *ends), np.int32)
    return np.array(np.broadcast_arrays(0, multiplier, (1 << shift) >> 1, shift, *ends), np.int64)


def group_requantizers(out: QParams, groups: int, multiplier: Array, shift: Array, bound: ArrayLike = NARROW) -> Array:
    """(groups, FIELDS), for an op whose constants are the same within a group."""
    table = requantizer_table(out, by_group(multiplier), by_group(shift), bound)
    return np.array(np.broadcast_to(table.reshape(FIELDS, -1), (FIELDS, groups)).T, order="C")


@inline
def read_requantizer(table: Items, at: int) -> Requantizer:
    return table[at], table[at + 1], table[at + 2], table[at + 3], table[at + 4], table[at + 5], table[at + 6]


@inline
def load_requantizers(table: Items, at: int, size: int, n: int) -> Requantizer:
    """A requantizer for each lane, from a table of (FIELDS, size)."""
    return (
        load(table, at, n), load(table, at + size, n), load(table, at + 2 * size, n), load(table, at + 3 * size, n),
        load(table, at + 4 * size, n), load(table, at + 5 * size, n), load(table, at + 6 * size, n),
    )  # fmt: skip


@intrinsic
def _scaled(_: Any, total: Any, boost: Any, multiplier: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        x, up, factor = (coerce(context, builder, *pair, total) for pair in zip(values, signature.args))
        if total.dtype == types.int64:
            return builder.mul(x, factor)
        # The even and the odd lanes are multiplied where they lie in their int64s, which saves moving them.
        long = ir.VectorType(ir.IntType(64), LANES // 2)
        half, pairs = long([32] * long.count), [builder.bitcast(v, long) for v in (builder.shl(x, up), factor)]
        even = builder.mul(*[builder.ashr(builder.shl(pair, half), half) for pair in pairs])
        odd = builder.mul(*[builder.ashr(pair, half) for pair in pairs])
        tops = x.type([lane + LANES if lane % 2 else lane + 1 for lane in range(LANES)])
        return builder.shuffle_vector(builder.bitcast(even, x.type), builder.bitcast(odd, x.type), tops)

    return total(total, boost, multiplier), generate


@intrinsic
def narrowed(_: Any, limit: Any) -> Any:
    """A code, or lanes of them, as int16."""
    result = like(limit, types.int16)
    return result(limit), lambda context, builder, _, values: builder.trunc(values[0], context.get_value_type(result))


@inline
def shifted(total: Whole, requantizer: Requantizer) -> Whole:
    """The codes of a total that is already multiplied."""
    _, _, half, shift, zero_point, low, high = requantizer
    codes = ((total + half) >> shift) + zero_point
    # Narrowing with saturation is one instruction, and leaves half as many registers to clamp.
    return clamp(convert(clamp(codes, -(2**15), 2**15 - 1), np.int16), narrowed(low), narrowed(high))


@inline
def requantize(total: Whole, requantizer: Requantizer) -> Whole:
    return shifted(_scaled(total, requantizer[0], requantizer[1]), requantizer)
