"""The C that takes a layer's total to a code: the cheapest form that the layer's constants prove to be exact."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.export.c import text
from minqat.export.c.program import Program
from minqat.export.c.tasks import dtype_of
from minqat.integer.fixed_point import MAX_SHIFT, MAX_TOTAL
from minqat.integer.steps import Value

INT32 = 2**31


def total_dtype(bound: ArrayLike) -> np.dtype[Any]:
    return np.dtype(np.int32 if np.max(bound) < INT32 else np.int64)


def total_type(bound: ArrayLike) -> str:
    return text.type_of(total_dtype(bound))


def saturated(c: Program, out: Value, code: str, group: str = "0") -> str:
    """A code of 32 bits, brought within its grid."""
    grid, kind = out.grid, text.type_of(dtype_of(out))
    if (grid.lows == -grid.qmax - 1).all() and grid.qmax + 1 == 2 ** (grid.bits - 1):
        return f"({kind})MQ_SATURATE({code}, {grid.bits})"
    return f"({kind})mq_clamp({code}, {c.each('low', grid.lows, group)}, {grid.qmax})"


def placed(
    c: Program, out: Value, product: str, bound: ArrayLike, shift: ArrayLike, index: str, group: str = "0"
) -> str:
    """The code for a 64-bit product that is at most `bound`. `index` chooses among the shifts."""
    grid, by = out.grid, c.each("shift", shift, index)
    zero = c.each("zero", grid.zero_point, group)
    if np.max(np.ldexp(np.asarray(bound, np.float64), -np.asarray(shift))) <= INT32 / 2:
        return saturated(c, out, f"(int32_t)mq_round({product}, {by}) + {zero}", group)
    limits = f"{zero}, {c.each('low', grid.lows, group)}, {grid.qmax}"
    return f"({text.type_of(dtype_of(out))})mq_place({product}, {by}, {limits})"


class Rounding:
    """For totals that are at most `bound`. Each array has an entry for each channel, or one for all.

    Doubling a multiplier and adding 1 to its shift changes no result, so mostly the channels can share one shift.
    """

    def __init__(self, c: Program, out: Value, multiplier: ArrayLike, shift: ArrayLike, bound: ArrayLike) -> None:
        self._c, self._out = c, out
        self._multiplier, self._shift, self._bound = map(np.ravel, np.broadcast_arrays(multiplier, shift, bound))
        own, longest, largest = self._shift, self._shift.max(), max(float(self._bound.max()), 1)
        self._lift: int | None = None  # the total is multiplied by 2**lift, and then only the high word is needed
        lifts = [lift for lift in range(31) if largest * 2**lift < INT32 and longest + lift <= MAX_SHIFT]
        shared = [(lift, np.full_like(own, max(32 - lift, longest))) for lift in lifts]
        apart = [(lift, np.maximum(33 - lift, own)) for lift in lifts]  # as where some channels are all but dead
        for lift, shifts in (*shared, *apart, (None, np.full_like(own, longest))):
            scaled = np.ldexp(self._multiplier.astype(np.float64), shifts - own)
            if (np.abs(scaled) < INT32).all() and (np.abs(scaled) * self._bound <= MAX_TOTAL).all():
                self._lift, self._multiplier, self._shift = lift, scaled.astype(np.int64), shifts
                return

    def __call__(self, total: str, channel: str = "0", group: str = "0") -> str:
        c, out = self._c, self._out
        multiplier = c.each("multiplier", self._multiplier, channel)
        if self._lift is None:
            bound = np.abs(self._multiplier) * self._bound.astype(np.float64)
            return placed(c, out, f"(int64_t)({total}) * {multiplier}", bound, self._shift, channel, group)
        lifted = f"(int32_t)({total})" + (f" * {2**self._lift}" if self._lift else "")
        zero, beyond = (
            c.each("zero", out.grid.zero_point, group),
            c.each("shift", self._shift + self._lift - 32, channel),
        )
        if beyond != "0":
            return saturated(c, out, f"mq_round_beyond({lifted}, {multiplier}, {beyond}) + {zero}", group)
        return saturated(c, out, f"mq_round_high({lifted}, {multiplier}, {zero})", group)
