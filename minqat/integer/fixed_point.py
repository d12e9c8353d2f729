"""Fixed-point arithmetic. A real factor becomes multiplier / 2**shift, and there is one rounding rule.

Everything here is int64. The bounds that `require_fits` checks are the proof that nothing overflows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape, Spec
from minqat.formats.qparams import QParams, by_group
from minqat.ops.common import require

CODE = np.dtype(np.int16)  # every activation, whatever its bits
MAX_SHIFT = 62
MAX_SPACING = 8  # of a table, so that int32 can interpolate it
MAX_TOTAL = 2.0**62  # leaves room in int64 for the half that rounding adds
MAX_SAMPLE_BYTES = 2**30  # of working memory for one sample


def round_shift(total: Array, shift: ArrayLike) -> Array:
    """total / 2**shift, to the nearest whole number, with ties going up."""
    shift = np.asarray(shift, np.int64)
    return (total + ((1 << shift) >> 1)) >> shift


def activation_grid(scale: ArrayLike, zero_point: ArrayLike, qmin: int, qmax: int, rectified: bool = False) -> QParams:
    """A grid that every runtime can hold in int16. It has one scale, or one for each index of axis -2."""
    scales, zero_points = np.ravel(scale).tolist(), np.ravel(zero_point).tolist()
    whole = all(type(number) is int for number in (*zero_points, qmin, qmax))
    fits = whole and -(2**15) <= qmin <= 0 < qmax < 2**15 and len(scales) == len(zero_points) > 0
    require(fits, f"Codes {qmin} to {qmax}, with {len(scales)} scales, are not an int16 grid.")
    if not all(1e-38 < each < 3.4028235e38 for each in scales):
        raise MinqatError(f"Scales must be positive float32 numbers, not {tuple(scales)}.")
    if not all(qmin <= zero <= qmax for zero in zero_points):
        raise MinqatError(f"Zero points {tuple(zero_points)} are off the grid {qmin} to {qmax}.")
    grid = QParams(scales, zero_points, qmin, qmax, rectified)
    fits = max(scales) * grid.reach <= 3.4e38
    require(fits, f"With a scale of {max(scales)}, its codes stand for more than float32 holds.")
    return grid


Q15 = activation_grid(2.0**-15, 0, -(2**15), 2**15 - 1)
Q12 = activation_grid(2.0**-12, 0, -(2**15), 2**15 - 1)


def fixed_point(
    factors: Sequence[ArrayLike], bounds: Sequence[ArrayLike], bits: int = 31, longest: int = MAX_SHIFT
) -> tuple[list[Array], Array]:
    """Whole multipliers and one shift, so that the sum of `term * factor` becomes `sum(term * multiplier) >> shift`.

    Each multiplier is `factor * 2**shift`, rounded, so the longer the shift, the more digits it keeps. Two things limit
    the shift. Write a positive number as `fraction * 2**exponent`, with the fraction in [0.5, 1), as frexp does:

    - The largest multiplier is below `2**(exponent + shift)`, and must fit `bits` bits.
    - No term is beyond its bound, so the sum is at most `sum(|factor| * bound) * 2**shift`. That must fit int64, with
      room for the half that rounding adds.
    """
    magnitudes = np.broadcast_arrays(*[np.abs(np.asarray(factor, np.float64)) for factor in factors])
    largest_sum = sum(magnitude * np.asarray(bound, np.float64) for magnitude, bound in zip(magnitudes, bounds))
    room_in_multiplier = bits - np.frexp(np.max(magnitudes, 0))[1]
    room_in_sum = MAX_SHIFT - 1 - np.frexp(largest_sum)[1]
    room = np.minimum(room_in_multiplier, room_in_sum)
    shift = np.clip(room, 0, longest).astype(np.int64)

    # Rounding can carry into one more bit. A factor too large for any shift saturates the result, capped or not.
    limit = 2 ** np.where(room < 0, 31, bits) - 1
    multipliers = [np.clip(np.rint(np.ldexp(factor, shift)), -limit, limit).astype(np.int64) for factor in factors]
    return multipliers, shift


def multiplier_bits(out: QParams) -> int:
    """Enough that a multiplier's own error is below 1/128 of an output step."""
    return out.bits + 7


def require_fits(shift: Array, *terms: tuple[ArrayLike, Array]) -> None:
    """Prove that a sum of (bound on a value, its multiplier) terms can be rounded within int64."""
    require(((shift >= 0) & (shift <= MAX_SHIFT)).all(), f"A shift is outside 0 to {MAX_SHIFT}.")
    total = sum(np.asarray(bound, np.float64) * np.abs(multiplier) for bound, multiplier in terms)
    require(np.all(total <= MAX_TOTAL), "Its accumulator could overflow 64 bits.")


def require_room(nbytes: int) -> None:
    require(nbytes <= MAX_SAMPLE_BYTES, f"One sample needs {nbytes:,} bytes, and the limit is {MAX_SAMPLE_BYTES:,}.")


def require_shapes(shape: Shape, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None:
            require(array.shape == shape, f"Its {name} has shape {array.shape}, where {shape} is needed.")


def require_single(*grids: QParams | None) -> None:
    require(all(grid is None or grid.groups == 1 for grid in grids), "It needs one grid for a whole tensor.")


def require_same_grid(grids: Sequence[QParams], out: QParams) -> None:
    """For an op that passes codes on as they are."""
    require_single(out)
    require(list(grids) == [out], "Its result must be on its input's grid.")


def signed_bits(array: Array) -> int:
    """The fewest bits, from 2, that hold every value in two's complement."""
    return max(2, max(int(array.max()), -int(array.min()) - 1).bit_length() + 1)


def narrowest(array: Array, copy: bool = True) -> Array:
    return array.astype(next(f"i{size}" for size in (1, 2, 4, 8) if signed_bits(array) <= 8 * size), copy=copy)


def code_spec(shape: Shape) -> Spec:
    return Spec(shape, CODE)


def interpolate(table: Array, position: Array, spacing: int, row: Array | int = 0) -> Array:
    """Read between the entries of a row of a table, which lie 2**spacing positions apart."""
    index = position >> spacing
    below = table[row, index]
    return (
        below + round_shift((table[row, index + 1] - below) * (position - (index << spacing)), spacing)
        if spacing
        else below
    )


def table_length(source: QParams, spacing: int) -> int:
    return ((source.qmax - source.qmin) >> spacing) + 1 + (spacing > 0)


def table_spacing(table: Array, source: QParams) -> int:
    """A table's length tells its spacing."""
    spacings = [spacing for spacing in range(MAX_SPACING + 1) if table.shape[-1:] == (table_length(source, spacing),)]
    require(spacings, f"A table of shape {table.shape} does not cover codes {source.qmin} to {source.qmax}.")
    return spacings[0]


def build_table(function: Callable[[Array], Array], source: QParams, out: QParams) -> Array:
    """The output code for each input code, a row for each group.

    Past 8 bits, only every 2**spacing-th is kept: the widest spacing at which every code is within 1.45 steps of
    the function. That is within one step of its rounded value, in float32 as well as in float64.
    """

    def values_at(positions: Array) -> Array:
        steps = (positions + source.qmin - source.zero_point[:, None]).astype(np.float32)
        with np.errstate(all="ignore"):
            y = np.nan_to_num(function((steps * source.scale[:, None].astype(np.float32)).astype(np.float64)))
        return np.broadcast_to(y, (max(source.groups, out.groups), y.shape[1]))

    positions = np.arange(source.qmax - source.qmin + 1)
    values, scales, zeros = values_at(positions), by_group(out.scale), by_group(out.zero_point)
    exact = np.clip(values, (by_group(out.lows) - zeros) * scales, (out.qmax - zeros) * scales) / scales + zeros
    for spacing in range(source.bits - 8, 0, -1):
        table = out.quantize(values_at(np.arange(table_length(source, spacing)) << spacing)).astype(np.int64)
        if np.abs(interpolate(table, positions, spacing, np.arange(len(table))[:, None]) - exact).max() <= 1.45:
            return table
    return out.quantize(values).astype(np.int64)


def integer_root(values: Array) -> Array:
    """floor(sqrt(v)), exactly, for v up to 2**62. The float root is only a first guess."""
    root = np.sqrt(values).astype(np.int64)
    root -= root * root > values
    return root + ((root + 1) * (root + 1) <= values)
