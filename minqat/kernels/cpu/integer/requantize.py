"""Requantization, the last step of an integer op: multiply, round, add the zero point and clamp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numpy.typing import ArrayLike

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.kernels.cpu.instructions import add_pairs, lanes_of, top_of_low_product
from minqat.kernels.cpu.lanes import Items, convert, load
from minqat.kernels.integer_formulas import Whole, clamp
from minqat.kernels.primitives import LANES, Lanes, call_llvm, coerce, constant, inline, like, mangled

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


def short_requantizers(out: QParams, multiplier: Array, shift: Array) -> Array | None:
    """The same for int32 totals, in half the instructions, if the multipliers are as short as 8-bit results need.

    The product then drops only 16 bits, and the zero point is in the half.
    """
    zero_point, rest = by_group(out.zero_point), np.minimum(shift - 16, 31)
    # A longer shift is an idle channel's. It makes any such product 0, and so does a multiplier of 0.
    multiplier, rest = np.where(rest < 31, multiplier, 0), np.where(rest < 31, rest, 1)
    if multiplier.min() < 0 or multiplier.max() >= 2**15 or rest.min() < 1:
        return None
    half = (2 * zero_point + 1) << (rest - 1)
    fields = np.broadcast_arrays(0, multiplier, half, rest, 0, by_group(out.lows), out.qmax)
    return np.array(fields, np.int32) if np.abs(half).max() < 2**30 else None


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
def long_product(_: Any, a: Any, b: Any) -> Any:
    """Lanes times int32 lanes or an int32, in int64. The even lanes come first, and `_halves` restores the order.

    They are multiplied where they lie in their int64s, which saves moving them.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        long = ir.VectorType(ir.IntType(64), LANES // 2)
        half, factors = long([32] * long.count), (values[0], coerce(context, builder, values[1], b, Lanes(types.int32)))

        def widened(x: Any, parity: int) -> Any:
            if x.type.element.width == 64:
                return lanes_of(builder, x, x, range(parity, LANES, 2))
            # LLVM finds the short multiply only in this very form, so a fence keeps it from being simplified.
            moved = lanes_of(builder, x, x, [lane | 1 for lane in range(LANES)]) if parity else x
            reals = builder.bitcast(moved, ir.VectorType(ir.DoubleType(), long.count))
            fenced = call_llvm(builder, f"llvm.arithmetic.fence.{mangled(reals.type)}", reals.type, reals)
            return builder.ashr(builder.shl(builder.bitcast(fenced, long), half), half)

        even, odd = (builder.mul(*[widened(x, parity) for x in factors]) for parity in (0, 1))
        return lanes_of(builder, even, odd, range(LANES))

    return Lanes(types.int64)(a, b), generate


@intrinsic
def _halves(_: Any, total: Any) -> Any:
    """The top and the bottom 32 bits of a `long_product`, or of a sum of them."""
    ints = Lanes(types.int32)

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        parts = [lanes_of(builder, values[0], values[0], range(at, at + LANES // 2)) for at in (0, LANES // 2)]
        even, odd = (builder.bitcast(part, context.get_value_type(ints)) for part in parts)
        places = [(lane & -2) + LANES * (lane & 1) for lane in range(LANES)]
        return cgutils.pack_array(
            builder, [lanes_of(builder, even, odd, [at + top for at in places]) for top in (1, 0)]
        )

    return types.UniTuple(ints, 2)(total), generate


@inline
def rounded(total: Whole, shift: int) -> Whole:
    """`round_shift` of long products, in int32. It is exact within 2**29, and beyond that stays beyond it."""
    total += (1 << shift) >> 1
    if shift < 4:
        total, shift = clamp(total, -(2**40), 2**40) << 4, shift + 4
    top, bottom = _halves(total)
    if shift >= 32:
        return top >> (shift - 32)  # at most 2**30, since totals are within 2**62
    limit = 1 << (shift - 2)
    return (clamp(top, -limit, limit - 1) << (32 - shift)) | ((bottom >> shift) & ((1 << (32 - shift)) - 1))


@intrinsic
def _top_of_short_product(_: Any, total: Any, multiplier: Any) -> Any:
    """(total * multiplier) >> 16, for multipliers of 15 bits, from the total's two halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        sixteen = constant(values[0].type, 16)
        return add_pairs(builder, values[0], builder.shl(values[1], sixteen), top_of_low_product(builder, *values))

    return total(total, multiplier), generate


@intrinsic
def narrowed(_: Any, limit: Any) -> Any:
    """A code, or lanes of them, as int16."""
    result = like(limit, types.int16)
    return result(limit), lambda context, builder, _, values: builder.trunc(values[0], context.get_value_type(result))


@inline
def placed(codes: Whole, low: Whole, high: Whole) -> Whole:
    """Clamped, in int16. Narrowing with saturation is one instruction, and leaves half as many registers to clamp."""
    return clamp(convert(clamp(codes, -(2**15), 2**15 - 1), np.int16), narrowed(low), narrowed(high))


@inline
def shifted(total: Whole, requantizer: Requantizer) -> Whole:
    """The codes of a total that is already multiplied."""
    _, _, half, shift, zero_point, low, high = requantizer
    return placed(((total + half) >> shift) + zero_point, low, high)


@inline
def requantize_short(total: Whole, requantizer: Requantizer) -> Whole:
    """For a table that `short_requantizers` gave."""
    _, multiplier, half, shift, _, low, high = requantizer
    return placed((_top_of_short_product(total, multiplier) + half) >> shift, low, high)


def _scaled(total: Whole, boost: Whole, multiplier: Whole) -> Whole:
    raise NotImplementedError("It is for kernels, which compile the form below that suits the total's type.")


@overload(_scaled, jit_options={"forceinline": True}, strict=False)
def _scaled_by_type(total: Any, boost: Any, multiplier: Any) -> Any:
    if total.dtype == types.int64:
        return lambda total, boost, multiplier: total * multiplier
    return lambda total, boost, multiplier: _halves(long_product(total << boost, multiplier))[0]


@inline
def requantize(total: Whole, requantizer: Requantizer) -> Whole:
    return shifted(_scaled(total, requantizer[0], requantizer[1]), requantizer)
