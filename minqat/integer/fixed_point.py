"""Fixed-point arithmetic. A real factor becomes multiplier / 2**shift, and there is one rounding rule.

Everything here is int64. The bounds that `require_fits` checks are the proof that nothing overflows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape, Spec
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


def by_group(values: Array) -> Array:
    """One value for each group, shaped to broadcast along axis -2."""
    return values.reshape(()) if values.size == 1 else values.reshape(-1, 1)


@dataclasses.dataclass(frozen=True)
class Grid:
    """What an activation's codes mean. It has one scale and zero point, or one for each index of axis -2."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    qmin: int
    qmax: int
    rectified: bool = False  # clamped at the zero point, which is a ReLU

    def __post_init__(self) -> None:
        whole = all(type(number) is int for number in (*self.zero_point, self.qmin, self.qmax))
        if not (
            whole and -(2**15) <= self.qmin <= 0 < self.qmax < 2**15 and len(self.scale) == len(self.zero_point) > 0
        ):
            raise MinqatError(
                f"Codes {self.qmin} to {self.qmax}, with {len(self.scale)} scales, are not an int16 grid."
            )
        if not all(1e-38 < scale < 3.4028235e38 for scale in self.scale):
            raise MinqatError(f"Scales must be positive float32 numbers, not {self.scale}.")
        if not all(self.qmin <= zero <= self.qmax for zero in self.zero_point):
            raise MinqatError(f"Zero points {self.zero_point} are off the grid {self.qmin} to {self.qmax}.")
        if max(self.scale) * self.reach > 3.4e38:
            raise MinqatError(f"With a scale of {max(self.scale)}, its codes stand for more than float32 holds.")

    @property
    def groups(self) -> int:
        return len(self.scale)

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    @functools.cached_property
    def scales(self) -> Array:
        return np.array(self.scale, np.float32).astype(np.float64)

    @functools.cached_property
    def zeros(self) -> Array:
        return np.array(self.zero_point, np.int64)

    @functools.cached_property
    def lows(self) -> Array:
        return self.zeros if self.rectified else np.full(self.groups, self.qmin, np.int64)

    @property
    def reach(self) -> int:
        """The furthest that a code can be from its zero point."""
        return max(self.qmax - min(self.zero_point), max(self.zero_point) - self.qmin)

    def require_groups(self, shape: Shape) -> None:
        require(
            self.groups == 1 or shape[-2:-1] == (self.groups,), f"Shape {shape} does not have {self.groups} groups."
        )

    def holds(self, codes: Array) -> bool:
        return bool((by_group(self.lows) <= codes).all() and codes.max() <= self.qmax)

    def centred(self, codes: Array) -> Array:
        return codes.astype(np.int64) - by_group(self.zeros)

    def place(self, steps: Array) -> Array:
        """The codes that are so many steps from zero, saturating."""
        return np.minimum(np.maximum(steps + by_group(self.zeros), by_group(self.lows)), self.qmax).astype(CODE)

    def steps(self, values: Array) -> Array:
        """Real values in steps of the grid, by training's rule: float32 division, with ties to even."""
        with np.errstate(over="ignore"):
            return np.rint(np.asarray(values, np.float32) / by_group(self.scales).astype(np.float32))

    def quantize(self, values: Array) -> Array:
        return self.place(self.steps(values))

    def dequantize(self, codes: Array) -> Array:
        return self.centred(codes).astype(np.float32) * by_group(self.scales).astype(np.float32)


Q15 = Grid((2.0**-15,), (0,), -(2**15), 2**15 - 1)
Q12 = dataclasses.replace(Q15, scale=(2.0**-12,))


def fixed_point(
    factors: Sequence[ArrayLike], bounds: Sequence[ArrayLike], bits: int = 31, longest: int = MAX_SHIFT
) -> tuple[list[Array], Array]:
    """Multipliers of up to `bits` bits with one shift, for a sum of terms with these factors and bounds."""
    sizes = np.broadcast_arrays(*[np.abs(np.asarray(factor, np.float64)) for factor in factors])
    total = sum(size * np.asarray(bound, np.float64) for size, bound in zip(sizes, bounds))
    room = np.minimum(bits - np.frexp(np.max(sizes, 0))[1], MAX_SHIFT - 1 - np.frexp(total)[1])
    shift = np.clip(room, 0, longest).astype(np.int64)
    # A factor too large for any shift saturates the result just as well when it is capped.
    limit = 2 ** np.where(room < 0, 31, bits) - 1
    return [np.clip(np.rint(np.ldexp(factor, shift)), -limit, limit).astype(np.int64) for factor in factors], shift


def multiplier_bits(out: Grid) -> int:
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


def require_single(*grids: Grid | None) -> None:
    require(all(grid is None or grid.groups == 1 for grid in grids), "It needs one grid for a whole tensor.")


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


def table_length(source: Grid, spacing: int) -> int:
    return ((source.qmax - source.qmin) >> spacing) + 1 + (spacing > 0)


def table_spacing(table: Array, source: Grid) -> int:
    """A table's length tells its spacing."""
    spacings = [spacing for spacing in range(MAX_SPACING + 1) if table.shape[-1:] == (table_length(source, spacing),)]
    require(spacings, f"A table of shape {table.shape} does not cover codes {source.qmin} to {source.qmax}.")
    return spacings[0]


def build_table(function: Callable[[Array], Array], source: Grid, out: Grid) -> Array:
    """The output code for each input code, a row for each group.

    Past 8 bits, only every 2**spacing-th is kept: the widest spacing at which every code is within 1.45 steps of
    the function. That is within one step of its rounded value, in float32 as well as in float64.
    """

    def values_at(positions: Array) -> Array:
        steps = (positions + source.qmin - source.zeros[:, None]).astype(np.float32)
        with np.errstate(all="ignore"):
            y = np.nan_to_num(function((steps * source.scales[:, None].astype(np.float32)).astype(np.float64)))
        return np.broadcast_to(y, (max(source.groups, out.groups), y.shape[1]))

    positions = np.arange(source.qmax - source.qmin + 1)
    values, scales, zeros = values_at(positions), by_group(out.scales), by_group(out.zeros)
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
